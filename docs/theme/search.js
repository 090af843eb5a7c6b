// The search takes a leading dash to mean "without", so a flag such as --holdout would find nothing.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  const plain = target.value.replace(/(^|\s)--(?=\w)/g, "$1");
  if (plain !== target.value) target.value = plain;
});
