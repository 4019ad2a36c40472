// Asking a question again and again, while someone can see the answer.

/** It stops when `signal` aborts. A hidden tab asks nothing. */
export async function poll(ask, everyMs, signal) {
  while (!signal?.aborted) {
    if (!document.hidden) await ask();
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}
