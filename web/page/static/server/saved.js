// What the page keeps in the browser. Where storage is full or forbidden, it works without.

function slot(storage, name) {
  return {
    read() {
      try {
        return JSON.parse(globalThis[storage].getItem(name));
      } catch {
        return null;
      }
    },
    write(value) {
      try {
        globalThis[storage].setItem(name, JSON.stringify(value));
      } catch {
        // Then it lasts until the reload.
      }
    },
  };
}

export const savedKey = slot("localStorage", "tokenspool.key");
// Each tab has its own chat.
export const savedChat = slot("sessionStorage", "tokenspool.chat");
export const savedKeyMark = slot("localStorage", "tokenspool.keyMark");
// Why the key was forgotten, for after the reload.
export const savedRefusal = slot("sessionStorage", "tokenspool.refusal");
