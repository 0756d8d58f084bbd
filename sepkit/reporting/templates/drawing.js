// Waveforms and spectrograms of the close look. As in the overview, a column holds the greatest value in it.
const SHADES = Array.from({ length: 256 }, (_, k) => {
  const { palette } = DATA.style, place = (k / 255) * (palette.length - 1);
  const low = Math.min(Math.floor(place), palette.length - 2);
  return [...palette[low].map((x, c) => x + (palette[low + 1][c] - x) * (place - low)), 255];
});

/** A cleared context with a pixel for each of the screen's. */
function fitted(canvas) {
  canvas.width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
  canvas.height = Math.max(1, Math.round(canvas.clientHeight * devicePixelRatio));
  return canvas.getContext("2d");
}

/** Samples `first` to `first + count`, with a magnitude of `top` at the edge. */
function drawWaveform(canvas, samples, first, count, top) {
  const pen = fitted(canvas), { width, height } = canvas, y = (value) => (height / 2) * (1 - value / top);
  const between = (place) => {
    const k = clamp(Math.floor(place), 0, samples.length - 1);
    return samples[k] + ((samples[k + 1] ?? samples[k]) - samples[k]) * (place - k);
  };
  pen.fillStyle = "#5b86b8"; // reads on a light page, on a dark one and on paper
  for (let x = 0; x < width; x++) {
    const from = first + (x * count) / width, to = from + count / width;
    let low = Math.min(between(from), between(to)), high = Math.max(between(from), between(to));
    for (let k = Math.max(0, Math.ceil(from)); k < to && k < samples.length; k++) {
      low = Math.min(low, samples[k]);
      high = Math.max(high, samples[k]);
    }
    pen.fillRect(x, y(high) - 0.5, 1, y(low) - y(high) + 1);
  }
}

/** A function that gives the power spectrum of the Hann-windowed frame around a sample. `size` is a power of 2. */
function analyser(size) {
  const table = (make) => Float64Array.from({ length: size }, (_, k) => make(k, (2 * Math.PI * k) / size));
  const cos = table((k, angle) => Math.cos(angle)), sin = table((k, angle) => -Math.sin(angle));
  const reversed = new Uint32Array(size), re = new Float64Array(size), im = new Float64Array(size);
  for (let k = 1; k < size; k++) reversed[k] = (reversed[k >> 1] >> 1) | (k & 1 ? size >> 1 : 0);
  return (samples, centre) => {
    for (let k = 0, place = centre - size / 2; k < size; k++, place++) {
      re[reversed[k]] = place >= 0 && place < samples.length ? samples[place] * (1 - cos[k]) : 0;
    }
    im.fill(0);
    for (let half = 1, stride = size / 2; half < size; half *= 2, stride /= 2) {
      for (let start = 0; start < size; start += 2 * half) {
        for (let a = start, b = start + half, turn = 0; a < start + half; a++, b++, turn += stride) {
          const x = re[b] * cos[turn] - im[b] * sin[turn], y = re[b] * sin[turn] + im[b] * cos[turn];
          re[b] = re[a] - x;
          im[b] = im[a] - y;
          re[a] += x;
          im[a] += y;
        }
      }
    }
    for (let k = 0; k < size / 2; k++) re[k] = re[k] ** 2 + im[k] ** 2;
    return re;
  };
}

/** Powers by column and row, with frames that shorten as the picture is zoomed in. */
function spectrogram(samples, first, count, width) {
  const size = 2 ** clamp(Math.round(Math.log2(Math.min(count / 24, 0.016 * DATA.rate))), 5, 11);
  const rows = Math.min(size / 2, 128), powers = new Float64Array(width * rows), analyse = analyser(size);
  const frames = Math.ceil(count / width / (size / 2)), shift = Math.log2(size / 2 / rows);
  let greatest = 0;
  for (let k = 0; k < width * frames; k++) {
    const spectrum = analyse(samples, Math.round(first + ((k + 0.5) * count) / (width * frames)));
    for (let bin = 0, column = Math.floor(k / frames) * rows; bin < size / 2; bin++) {
      const cell = column + (bin >> shift);
      if (spectrum[bin] > powers[cell]) greatest = Math.max(greatest, (powers[cell] = spectrum[bin]));
    }
  }
  return { powers, width, rows, greatest };
}

/** With a power of `top` as the palest shade. */
function drawSpectrogram(canvas, { powers, width, rows }, top) {
  const image = new ImageData(width, rows);
  for (let k = 0; k < powers.length; k++) {
    const shade = powers[k] ? clamp(1 + (10 * Math.log10(powers[k] / top)) / DATA.style.rangeDb, 0, 1) : 0;
    image.data.set(SHADES[Math.floor(255 * shade)], 4 * ((rows - 1 - (k % rows)) * width + Math.floor(k / rows)));
  }
  Object.assign(canvas, { width, height: rows }).getContext("2d").putImageData(image, 0, 0);
}
