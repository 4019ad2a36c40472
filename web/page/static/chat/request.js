// The /v1/jobs body that asks for a turn's answer.

/** Its images are Blobs, which the browser's database stores without copying them. */
export function bodyFor(turn, earlier, { model, max_tokens, temperature, system, raw, drops }) {
  const body = {
    model: model || null,
    max_tokens: max_tokens ? Number(max_tokens) : null,
    temperature: temperature ? Number(temperature) : null,
  };
  if (raw) return { ...body, prompt: turn.question };
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const each of earlier.filter(({ answer }) => !answer?.isRefused)) {
    const content = each.answer?.message?.content;
    messages.push(asked(each), ...(content ? [{ role: "assistant", content }] : []));
  }
  return { ...body, messages: [...messages, asked(turn)], truncation: drops ? "auto" : null };
}

function asked({ question, images }) {
  const parts = [...images, ...(question ? [{ type: "text", text: question }] : [])];
  return { role: "user", content: images.length ? parts : question };
}

export async function withImagesInline(body) {
  const inline = async (part) =>
    part instanceof Blob ? { type: "image_url", image_url: { url: await dataUrl(part) } } : part;
  const messages = body.messages?.map(async ({ role, content }) => ({
    role,
    content: Array.isArray(content) ? await Promise.all(content.map(inline)) : content,
  }));
  return messages ? { ...body, messages: await Promise.all(messages) } : body;
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("The browser has lost one of this chat's images."));
    reader.readAsDataURL(blob);
  });
}
