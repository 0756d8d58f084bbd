// Read any stretch of any signal from what preview.py wrote, which describes the format.
const BLOCK = 64, BASE = 215, MIDDLE = 108, STEPS_PER_OCTAVE = 6, SILENT = 1;
const MOST_PARTS_KEPT = 8;

class Sound {
  #parts = new Map();

  /** Over file://, loading a script is the one way to read another file. */
  #load(number) {
    if (number === DATA.sound.lastPart) return Promise.resolve(fromBase64(DATA.sound.last));
    const name = `${DATA.sound.folder}/${number}.js`, script = element("script", { src: name });
    return new Promise((resolve, reject) => {
      script.onload = script.onerror = () => {
        const text = script.samples;
        script.remove();
        if (text === undefined) {
          this.#parts.delete(number);
          return reject(new Error(`${name} is missing or damaged. Copy the result's whole folder to see and hear this moment.`));
        }
        const pairs = new Uint16Array(text.length);
        for (let k = 0; k < pairs.length; k++) pairs[k] = text.charCodeAt(k);
        resolve(new Uint8Array(pairs.buffer));
      };
      document.head.append(script);
    });
  }

  #part(number) {
    const part = this.#parts.get(number) ?? this.#load(number);
    this.#parts.delete(number);
    this.#parts.set(number, part);
    if (this.#parts.size > MOST_PARTS_KEPT) this.#parts.delete(this.#parts.keys().next().value);
    return part;
  }

  /** The samples between two times on the file's clock. */
  async stretch(from, to) {
    const [first, stop] = [from, to].map((time) => Math.round((time - DATA.start) * DATA.rate));
    const pieces = DATA.sound.pieces.filter((x) => x.start < stop && x.start + x.length > first);
    const parts = await Promise.all(pieces.map((x) => this.#part(x.part)));
    return new Stretch(first, Math.max(1, stop - first), pieces.map((x, k) => ({ ...x, bytes: parts[k] })));
  }
}

class Stretch {
  #decoded = new Map();

  constructor(first, length, pieces) {
    Object.assign(this, { first, length, pieces, from: DATA.start + first / DATA.rate });
  }

  /** Call visit(bytes, where its body starts, step size, its first sample's place here) for each sounding block. */
  #blocks(piece, signal, channel, visit) {
    const { bytes } = piece, { at, top } = piece.signals[signal], { channels } = DATA.signals[signal];
    const count = Math.ceil(piece.length / BLOCK), own = Math.min(channel, channels - 1) * count;
    const shift = piece.start - this.first, stop = own + Math.min(count, Math.ceil((this.length - shift) / BLOCK));
    const first = own + Math.max(0, Math.floor(-shift / BLOCK));
    for (let k = 0, body = at + channels * count; k < stop; k++) {
      const size = bytes[at + k];
      if (size === SILENT) continue;
      if (k >= first) visit(bytes, body, top * 2 ** ((size - BASE) / STEPS_PER_OCTAVE), shift + (k - own) * BLOCK);
      body += BLOCK + 1;
    }
  }

  /** The signals that a piece holds for this one: itself, or for an input that was left out, the stems. */
  #stored(piece, signal) {
    return piece.signals[signal] ? [signal] : [...piece.signals.keys()].slice(1);
  }

  /** One channel. A signal that has only one gives that. */
  samples(signal, channel) {
    const key = `${signal} ${channel}`;
    if (this.#decoded.has(key)) return this.#decoded.get(key);
    const samples = new Float32Array(this.length);
    for (const piece of this.pieces) {
      const stop = Math.min(this.length, piece.start + piece.length - this.first);
      for (const stored of this.#stored(piece, signal)) {
        this.#blocks(piece, stored, channel, (bytes, body, step, place) => {
          let whole = (bytes[body] - 1) * BASE + bytes[body + 1] - 1 - (BASE ** 2 - 1) / 2;
          for (let k = 0; k < BLOCK && place + k < stop; k++) {
            if (k) whole += bytes[body + 1 + k] - MIDDLE;
            if (place + k >= 0) samples[place + k] += whole * step;
          }
        });
      }
    }
    this.#decoded.set(key, samples);
    return samples;
  }

  /** The channel on which a signal is loudest, judged by its step sizes; or -1 if it is silent. */
  loudest(signal) {
    const energies = new Array(DATA.signals[signal].channels).fill(0);
    for (const channel of energies.keys()) {
      for (const piece of this.pieces) {
        for (const stored of this.#stored(piece, signal)) {
          this.#blocks(piece, stored, channel, (bytes, body, step) => (energies[channel] += step ** 2));
        }
      }
    }
    return energies.some((x) => x > 0) ? energies.indexOf(Math.max(...energies)) : -1;
  }
}

function peakOf(samples) {
  let peak = 0;
  for (let k = 0; k < samples.length; k++) peak = Math.max(peak, Math.abs(samples[k]));
  return peak;
}
