// What the other scripts share. They are joined into one, in the order that page.py lists them.
const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const DATA = JSON.parse($("#data").textContent);
const END = DATA.start + DATA.seconds;
const clamp = (x, low, high) => Math.max(low, Math.min(high, x));
const colourOf = (kind) => DATA.style.colours[kind % DATA.style.colours.length];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fromBase64(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let k = 0; k < bytes.length; k++) bytes[k] = letters.charCodeAt(k);
  return bytes;
}

/** Seconds as h:mm:ss. */
function clock(seconds, decimals = 3) {
  const units = Math.round(seconds * 10 ** decimals), whole = Math.floor(units / 10 ** decimals);
  const digits = (x, count = 2) => String(x).padStart(count, "0");
  const fraction = decimals ? `.${digits(units % 10 ** decimals, decimals)}` : "";
  return `${Math.floor(whole / 3600)}:${digits(Math.floor(whole / 60) % 60)}:${digits(whole % 60)}${fraction}`;
}

/** The seconds in h:mm:ss, m:ss or a plain number; or NaN. */
function secondsIn(text) {
  const plain = text.trim().replace(",", ".");
  return /^(\d+:){0,2}(\d+\.?\d*|\.\d+)$/.test(plain) ? plain.split(":").reduce((sum, x) => 60 * sum + +x, 0) : NaN;
}

function drawAxis(axis, from, span) {
  const step = DATA.style.steps.find((x) => x >= span / DATA.style.most);
  const decimals = Math.max(0, -Math.floor(Math.log10(step)));
  axis.replaceChildren();
  for (let k = Math.ceil(from / step - 1e-9); k * step <= from + span + 1e-9; k++) {
    const percent = (100 * (k * step - from)) / span, style = `--at: ${percent}%`;
    axis.append(element("i", { style }), element("span", { style, className: percent > 92 ? "edge" : "" }, clock(k * step, decimals)));
  }
}

/** How far along an element the pointer is, from 0 to 1. */
function along(event, target) {
  const box = target.getBoundingClientRect();
  return clamp((event.clientX - box.left) / box.width, 0, 1);
}
