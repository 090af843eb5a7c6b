# The one list of exports: type checkers read it, and so does `io.py`.

from ._src.io.export import export as export
from ._src.io.features.spec import Features as Features
from ._src.io.inspect import inspect as inspect
from ._src.io.metrics import Evaluation as Evaluation
from ._src.io.model.model import Model as Model
from ._src.io.model.serialization import load as load
from ._src.io.model.serialization import save as save
from ._src.io.predict import evaluate as evaluate
from ._src.io.predict import predict as predict
from ._src.io.reader import read as read
from ._src.io.train import Trained as Trained
from ._src.io.train import resume as resume
from ._src.io.train import train as train
