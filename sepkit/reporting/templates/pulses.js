// The table of pulses, with the user's changes. It knows nothing of the page.
const SAME_PULSE_S = 0.001;

class Pulses {
  /** In order of time: {time, kind, confidence, given, deleted, found}, where `found` is the first kind, or -1 if added. */
  all;
  #history = [];

  constructor(packed) {
    const column = (name, Type) => new Type(fromBase64(packed[name]).buffer);
    const kinds = column("kinds", Int16Array), confidences = column("confidences", Float32Array);
    const given = column("given", Uint8Array);
    this.all = Array.from(column("times", Float64Array), (time, k) => {
      return { time, kind: kinds[k], found: kinds[k], confidence: confidences[k], given: !!given[k], deleted: false };
    });
  }

  static doubtful = (pulse) => !pulse.given && pulse.confidence < DATA.pulses.doubtful;

  /** "deleted", "added", "relabelled" or "". */
  static change(pulse) {
    if (pulse.found < 0) return pulse.deleted ? "" : "added";
    return pulse.deleted ? "deleted" : pulse.kind === pulse.found ? "" : "relabelled";
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  /** How many pulses come before a time. */
  #before(time) {
    let low = 0, high = this.all.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.all[middle].time < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  between(from, to) {
    return this.all.slice(this.#before(from), this.#before(to));
  }

  nearest(time, reach, wanted = () => true) {
    const near = this.between(time - reach, time + reach).filter(wanted);
    return near.sort((a, b) => Math.abs(a.time - time) - Math.abs(b.time - time))[0];
  }

  /** Give these pulses new values of `kind` or `deleted`, as one step. */
  edit(pulses, values) {
    const earlier = pulses.map(({ kind, deleted }) => ({ kind, deleted }));
    this.#history.push(() => pulses.forEach((pulse, k) => Object.assign(pulse, earlier[k])));
    for (const pulse of pulses) Object.assign(pulse, values);
  }

  /** A pulse that is there already is given this kind, and not doubled. */
  add(time, kind) {
    const there = this.nearest(time, SAME_PULSE_S);
    if (there) {
      this.edit([there], { kind, deleted: false });
      return there;
    }
    const pulse = { time, kind, found: -1, confidence: 1, given: true, deleted: false };
    this.all.splice(this.#before(time), 0, pulse);
    this.#history.push(() => this.all.splice(this.all.indexOf(pulse), 1));
    return pulse;
  }

  undo() {
    this.#history.pop()?.();
  }

  /** The table that `events=` reads. */
  csv() {
    const cells = DATA.pulses.cells.map((x) => (/[",;\t\r\n]|^\s|\s$/.test(x) ? `"${x.replaceAll('"', '""')}"` : x));
    const rows = this.all.filter((x) => !x.deleted).map((x) => `${x.time.toFixed(6)},${cells[x.kind]}\r\n`);
    return `time_s,template\r\n${rows.join("")}`;
  }
}
