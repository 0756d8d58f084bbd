// Play all signals of a stretch in step, with one of them turned up, so that a switch loses no sample.
const SWITCH_S = 0.005;

class Player {
  #context = null;
  #voices = [];
  #began = 0;
  #seconds = 0;

  constructor(onChange) {
    this.onChange = onChange;
  }

  get playing() {
    return this.#voices.length > 0;
  }

  get mute() {
    return this.playing && this.#context.state !== "running";
  }

  /** Seconds into the stretch. */
  get position() {
    return (this.#context.currentTime - this.#began) % this.#seconds;
  }

  /** `signals` are arrays of samples, and `gains` make the one to hear audible and the others 0. */
  play(signals, gains, { loop, offset = 0 }) {
    this.stop();
    // At the recording's own rate, the browser's good resampler does the work, and not a buffer's crude one.
    const sampleRate = clamp(DATA.rate, 8000, 192000);
    const context = (this.#context ??= new AudioContext({ sampleRate }));
    context.resume();
    const when = context.currentTime + 0.03, playbackRate = DATA.rate / sampleRate;
    this.#voices = signals.map((samples, k) => {
      const buffer = new AudioBuffer({ length: samples.length, sampleRate });
      buffer.copyToChannel(samples, 0);
      const source = new AudioBufferSourceNode(context, { buffer, loop, playbackRate });
      const volume = new GainNode(context, { gain: gains[k] });
      source.connect(volume).connect(context.destination);
      source.start(when, offset * playbackRate);
      return { source, volume };
    });
    this.#voices[0].source.onended = () => this.stop();
    this.#began = when - offset;
    this.#seconds = signals[0].length / DATA.rate;
    this.onChange();
  }

  set(gains, loop) {
    this.#voices.forEach(({ source, volume }, k) => {
      source.loop = loop;
      volume.gain.setTargetAtTime(gains[k], this.#context.currentTime, SWITCH_S);
    });
  }

  stop() {
    for (const { source, volume } of this.#voices.splice(0)) {
      source.onended = null;
      source.stop();
      volume.disconnect();
    }
    this.onChange();
  }
}
