// The fields that a batch extracts, each into a column of its own.

import { find } from "../drawing/elements.js";

const MAX_FIELDS = 50;

const list = find("#fields");
const add = find("#add-field");

const part = (row, name) => find(`[data-part=${name}]`, row);

/** As the API takes them. A field that is still blank is passed over. */
export function namedFields() {
  const fields = [...list.children].map((row) => {
    const [name, kind, description] = ["name", "kind", "description"].map((each) => part(row, each).value.trim());
    const listed = kind === "choice" ? part(row, "choices").value.split(/[,，]/) : [];
    const choices = listed.map((each) => each.trim()).filter(Boolean);
    if (!name && (description || choices.length)) throw new Error("Give each field a name.");
    return { name, kind, choices, description, optional: part(row, "optional").checked };
  });
  return fields.filter(({ name }) => name);
}

add.addEventListener("click", () => {
  const row = find("#field").content.firstElementChild.cloneNode(true);
  const kind = part(row, "kind");
  kind.addEventListener("input", () => (part(row, "choices").parentNode.hidden = kind.value !== "choice"));
  find("button", row).addEventListener("click", () => {
    row.remove();
    add.disabled = false;
    add.focus();
    list.dispatchEvent(new Event("input", { bubbles: true }));
  });
  list.append(row);
  part(row, "name").focus();
  add.disabled = list.children.length >= MAX_FIELDS;
});
