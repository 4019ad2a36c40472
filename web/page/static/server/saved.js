// What the page keeps in the browser, besides chats. Where that is forbidden, it works without.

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
// The key that the server last refused, as {reason, chatsName}, until another is used.
export const savedRefusal = slot("localStorage", "tokenspool.refusal");
// Each tab has its own.
export const savedDraft = slot("sessionStorage", "tokenspool.draft");
// The fingerprint of the server's first key, if it was made in this browser.
export const savedHeir = slot("localStorage", "tokenspool.heir");
