// Connect the page's controls.
const REACH_PX = 6; // a click this near a pulse's mark means that pulse

$("#desk").hidden = false;
if (location.hash === "#listed") $("nav").hidden = false; // by an index that a later run made
const look = new Look();
const review = DATA.pulses && new Review(look);
const reveal = () => $("#look").scrollIntoView({ block: "nearest" });
const reach = (target, seconds) => (REACH_PX * seconds) / target.clientWidth;

/** Show a whole burst, or the start of one that is too long for that. */
function showBurst([start, seconds]) {
  const span = Math.min(Math.max(1.2 * seconds, 1), LONGEST_S);
  look.go(start, span, start + Math.min(seconds / 2, 0.45 * span));
}

/** Arrows move by `step` seconds, or ten times that with Shift or the page keys. */
function slide(target, step, move) {
  target.onkeydown = (event) => {
    const steps = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === " ") look.playOrStop();
    else if (event.key in steps) move(clamp(look.cursor + steps[event.key] * (event.shiftKey ? 10 : 1) * step(), DATA.start, END));
    else return;
    event.preventDefault();
  };
}

for (const whole of $$(".whole")) {
  whole.onclick = (event) => {
    const time = DATA.start + along(event, whole) * DATA.seconds, kind = event.target.closest(".lane")?.dataset.kind;
    // In an hour a pixel is seconds wide, so a click beside a mark must land on it.
    const pulse = review?.pulses.nearest(time, reach(whole, DATA.seconds), (x) => kind === undefined || x.kind === +kind);
    if (whole.dataset.signal) look.hear(+whole.dataset.signal);
    look.go(pulse?.time ?? time, Math.min(USUAL_S, DATA.seconds / 3));
    if (whole !== $("#timeline")) reveal();
  };
}
slide($("#timeline"), () => look.span / 2, (time) => look.go(time));
slide($("#close"), () => look.span / 200, (time) => look.point(time));
$("#close").onclick = (event) => {
  const time = look.from + along(event, $("#close")) * look.span;
  const pulse = event.target === $("#marks") && review.pulses.nearest(time, reach($("#close"), look.span));
  if (pulse) review.pick(pulse, { zoom: false });
  else look.point(time);
  if (look.player.playing) look.play(look.cursor - 0.1);
};

for (const button of $$("[data-burst]")) {
  button.onclick = () => {
    showBurst(DATA.bursts[button.dataset.burst]);
    $("#play").focus({ preventScroll: true });
    reveal();
  };
}
if (DATA.bursts.length) {
  const { bursts } = DATA;
  $("#previous-burst").onclick = () => showBurst(bursts.findLast(([start]) => start < look.cursor - 1e-4) ?? bursts.at(-1));
  $("#next-burst").onclick = () => showBurst(bursts.find(([start]) => start > look.cursor + 1e-4) ?? bursts[0]);
}

const shift = (by) => look.go(look.cursor + by * look.span, look.span, look.from + (0.5 + by) * look.span);
$("#earlier").onclick = () => shift(-0.8);
$("#later").onclick = () => shift(0.8);
$("#closer").onclick = () => look.go(look.cursor, look.span / 2);
$("#wider").onclick = () => look.go(look.cursor, look.span * 2);
$("#moment").onchange = ({ target }) => {
  const time = secondsIn(target.value);
  if (time >= DATA.start - 5e-4 && time <= END + 5e-4) return void look.go(time);
  target.setCustomValidity(`Give a time from ${clock(DATA.start)} to ${clock(END)}.`);
  target.reportValidity();
};
$("#play").onclick = () => look.playOrStop();
$("#hear").onchange = (event) => look.hear(+event.target.value);
$("#channel").onchange = () => look.load({ carryOn: true });
$("#loop").onchange = () => look.adjust();
$("#raise").onchange = () => {
  look.adjust();
  look.draw();
};
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select, input:not([type])")) return;
  const press = (name) => () => $(name).click(), other = () => look.hear(look.heard ? 0 : look.stem);
  const act = { p: press("#play"), b: other, "+": press("#closer"), "=": press("#closer"), "-": press("#wider") }[event.key.toLowerCase()];
  if (!act) return;
  event.preventDefault();
  act();
});

new ResizeObserver(() => {
  look.draw();
  review?.drawMarks();
}).observe($("#close"));
addEventListener("beforeprint", () => $$("details.printed").forEach((x) => (x.open = true)));

if (DATA.bursts.length) showBurst(DATA.bursts[0]);
else look.go(DATA.start);
