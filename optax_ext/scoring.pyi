from ._src.scoring.scorer import Scorer as Scorer
