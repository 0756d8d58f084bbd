// The close look: a stretch of the input above the same stretch of one stem, and the controls to hear them.
const SHORTEST_S = Math.min(0.01, DATA.seconds);
const LONGEST_S = Math.min(60, 3e6 / DATA.rate, DATA.seconds); // which bounds the time to draw
const LEAST_HEARD_S = 2; // a shorter picture is played with what surrounds it
const USUAL_S = 6;
const QUIET = 0.25; // a stem whose peak is under this share of the loudest signal's is raised to it
const MOST_RAISED = 1e5;
const PATIENCE_MS = 3000;

class Look extends EventTarget {
  from = DATA.start;
  span = Math.min(USUAL_S, LONGEST_S);
  cursor = DATA.start;
  heard = 0;
  stem = Math.max(1, DATA.signals.findIndex((x) => x.label === "After"));
  sound = new Sound();
  player = new Player(() => this.#showPlaying());
  /** What is loaded: its start, its channel, and the samples and peak of each signal. */
  loaded = null;
  #turn = 0;
  #wanted = false;
  #frame = 0;

  /** Put the cursor at a time, and show `span` seconds around `centre`. */
  go(time, span = this.span, centre = time) {
    this.span = clamp(span, SHORTEST_S, LONGEST_S);
    this.from = clamp(centre - this.span / 2, DATA.start, END - this.span);
    for (const here of $$(".here")) {
      here.hidden = false;
      here.style.left = `${(100 * (this.from - DATA.start)) / DATA.seconds}%`;
      here.style.width = `${(100 * this.span) / DATA.seconds}%`;
    }
    this.point(clamp(time, this.from, this.from + this.span));
    drawAxis($("#close .axis"), this.from, this.span);
    this.dispatchEvent(new Event("view"));
    return this.load();
  }

  /** Move the cursor, and the picture only if it must. */
  point(time) {
    this.cursor = clamp(time, DATA.start, END);
    if (Math.abs(this.cursor - this.from - this.span / 2) > this.span / 2 + 1e-9) return void this.go(this.cursor);
    $("#moment").value = clock(this.cursor);
    $("#moment").setCustomValidity("");
    const values = { ariaValueMin: DATA.start, ariaValueMax: END, ariaValueNow: this.cursor };
    for (const slider of $$("[role=slider]")) Object.assign(slider, values, { ariaValueText: clock(this.cursor) });
    $("#cursor").style.left = `${(100 * (this.cursor - this.from)) / this.span}%`;
  }

  async load({ carryOn = false } = {}) {
    const turn = ++this.#turn, seconds = Math.min(Math.max(this.span, LEAST_HEARD_S), DATA.seconds);
    const from = clamp(this.from - (seconds - this.span) / 2, DATA.start, END - seconds);
    $("#close").ariaBusy = true;
    const stretch = await this.sound.stretch(from, from + seconds).catch((error) => error);
    if (turn !== this.#turn) return;
    const failed = stretch instanceof Error;
    this.#complain(failed ? stretch.message : "");
    const sounding = this.player.playing ? this.loaded.from + this.player.position : undefined;
    this.loaded = failed ? null : this.#decoded(stretch);
    this.draw();
    $("#close").ariaBusy = false;
    if (failed) this.player.stop();
    else if (this.player.playing || this.#wanted) this.play(carryOn ? sounding : undefined);
    this.#wanted = false;
  }

  #complain(message) {
    Object.assign($("#trouble"), { hidden: !message, textContent: message });
  }

  /** Unless the user names a channel, take the one on which the removed sound, or else the stem shown, is loudest. */
  #decoded(stretch) {
    const removed = DATA.signals.findIndex((x) => x.label === "Removed");
    const guides = [removed, this.stem, 0].filter((k) => DATA.signals[k]?.channels > 1);
    const named = +$("#channel").value;
    const channel = named >= 0 ? named : (guides.map((k) => stretch.loudest(k)).find((x) => x >= 0) ?? 0);
    const signals = DATA.signals.map((_, k) => stretch.samples(k, channel));
    return { from: stretch.from, channel, signals, peaks: signals.map(peakOf) };
  }

  /** The factor by which a signal is raised beside the others. */
  #raised(signal) {
    const { peaks } = this.loaded, wanted = $("#raise").checked && peaks[signal] > 0;
    return wanted ? clamp((QUIET * Math.max(...peaks)) / peaks[signal], 1, MOST_RAISED) : 1;
  }

  #gains() {
    const common = 0.9 / (Math.max(...this.loaded.peaks) || 1);
    return DATA.signals.map((_, k) => (k === this.heard ? common * this.#raised(k) : 0));
  }

  draw() {
    if (!this.loaded) return $$("#before canvas, #after canvas").forEach(fitted);
    const { from, channel, signals, peaks } = this.loaded;
    const first = (this.from - from) * DATA.rate, count = this.span * DATA.rate;
    const width = Math.max(1, Math.round($("#close").clientWidth));
    const panes = [[$("#before"), 0], [$("#after"), this.stem]].map(([pane, k]) => {
      return { pane, k, raised: this.#raised(k), spectra: spectrogram(signals[k], first, count, width) };
    });
    const palest = Math.max(...panes.map((x) => x.spectra.greatest * x.raised ** 2));
    for (const { pane, k, raised, spectra } of panes) {
      const top = (Math.max(...peaks) || 1) / raised, { label, channels } = DATA.signals[k];
      const decibels = Math.round(20 * Math.log10(raised));
      const remarks = [channels > 1 && `channel ${channel + 1}`, decibels && `raised by ${decibels} dB`, !peaks[k] && "silent here"];
      $(".caption", pane).replaceChildren(element("b", {}, label), ["", ...remarks.filter(Boolean)].join(", "));
      $(".top", pane).textContent = `${Math.round(20 * Math.log10(top))} dBFS`.replace("-", "−");
      drawWaveform($(".waveform", pane), signals[k], first, count, top);
      drawSpectrogram($(".spectrogram", pane), spectra, palest / raised ** 2);
    }
  }

  /** Switch to a signal, without a break if one is playing. */
  hear(signal) {
    this.heard = signal;
    $(`#hear [value="${signal}"]`).checked = true;
    if (signal && signal !== this.stem) {
      this.stem = signal;
      const elsewhere = +$("#channel").value < 0 && DATA.signals[signal].channels > 1;
      if (elsewhere && !DATA.signals.some((x) => x.label === "Removed")) return void this.load({ carryOn: true });
      this.draw();
    }
    this.adjust();
  }

  adjust() {
    if (this.player.playing) this.player.set(this.#gains(), $("#loop").checked);
  }

  /** From a time on; or from the start of what is loaded, unless that is long before the cursor. */
  play(time = this.cursor - USUAL_S / 2) {
    const offset = Math.max(0, time - this.loaded.from);
    this.#complain("");
    this.player.play(this.loaded.signals, this.#gains(), { loop: $("#loop").checked, offset });
    setTimeout(() => this.player.mute && this.#complain("The browser has no sound output to play on."), PATIENCE_MS);
  }

  playOrStop() {
    if (this.player.playing) this.player.stop();
    else if ($("#close").ariaBusy === "true") this.#wanted = true;
    else if (this.loaded) this.play();
  }

  #showPlaying() {
    const { playing } = this.player, head = $("#playhead");
    const place = playing ? (this.loaded.from + this.player.position - this.from) / this.span : -1;
    if ($("#play").textContent !== (playing ? "Stop" : "Play")) $("#play").textContent = playing ? "Stop" : "Play";
    head.hidden = place < 0 || place > 1;
    head.style.left = `${100 * place}%`;
    cancelAnimationFrame(this.#frame);
    if (playing) this.#frame = requestAnimationFrame(() => this.#showPlaying());
  }
}
