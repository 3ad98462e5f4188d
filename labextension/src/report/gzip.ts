export async function gunzip(bytes: BlobPart): Promise<string> {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  // Through a `Response`, Firefox would call damaged data an aborted operation.
  const pieces: string[] = [];
  const sink = new WritableStream<string>({ write: (piece) => void pieces.push(piece) });
  await stream.pipeThrough(new TextDecoderStream()).pipeTo(sink);
  return pieces.join("");
}

export const isGzip = (bytes: Uint8Array) => bytes[0] === 0x1f && bytes[1] === 0x8b;

export function fromBase64(text: string): Uint8Array<ArrayBuffer> {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}
