// List the pulses a page at a time, mark them in the close look, and save the corrected table with its command.
const PAGE = 10;
const PULSE_S = 0.5; // shown around a pulse that is picked
const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

class Review {
  pulses = new Pulses(DATA.pulses);
  current = null;
  unsaved = false;
  #listed = [];
  #page = 0;

  constructor(look) {
    this.look = look;
    look.addEventListener("view", () => ($("#order").value === "view" ? this.list() : this.drawMarks()));
    $("#order").onchange = () => this.list();
    $("#previous-page").onclick = () => this.#showPage(this.#page - 1);
    $("#next-page").onclick = () => this.#showPage(this.#page + 1);
    $("#add").onclick = () => this.#add();
    $("#delete-shown").onclick = () => this.#edit(this.#inView().filter((x) => !x.deleted), { deleted: true });
    $("#undo").onclick = () => this.#undo();
    $("#save").onclick = () => this.#save();
    $("#saved-at").oninput = () => this.#showCommand();
    $("#copy").onclick = () => this.#copy();
    $("#save-command").onclick = () => {
      download($("#save").dataset.name.replace(/\.csv$/, "-command.txt"), "text/plain", `${$("#command").textContent}\n`);
    };
    addEventListener("beforeunload", (event) => this.unsaved && event.preventDefault());
    this.list();
    this.#showChanges();
    this.#showCommand();
  }

  #inView() {
    return this.pulses.between(this.look.from, this.look.from + this.look.span);
  }

  /** List the pulses anew, at the page that has `shown`. */
  list(shown = null, page = 0) {
    const { all } = this.pulses, doubt = (x) => (x.given ? 2 : x.confidence);
    this.#listed = {
      doubt: () => [...all].sort((a, b) => doubt(a) - doubt(b)),
      time: () => all,
      view: () => this.#inView(),
      changed: () => all.filter(Pulses.change),
    }[$("#order").value]();
    const place = this.#listed.indexOf(shown);
    this.#showPage(place < 0 ? page : Math.floor(place / PAGE));
  }

  #showPage(page) {
    const count = this.#listed.length, last = Math.max(0, Math.ceil(count / PAGE) - 1);
    const first = (this.#page = clamp(page, 0, last)) * PAGE, body = $("#pulses tbody");
    const focus = $$("button, select", body).indexOf(document.activeElement);
    body.replaceChildren(...this.#listed.slice(first, first + PAGE).map((pulse) => this.#row(pulse)));
    $$("button, select", body)[focus]?.focus({ preventScroll: true });
    const [from, to] = [first + 1, Math.min(count, first + PAGE)].map((x) => x.toLocaleString("en"));
    $("#page").textContent = count ? `${from} to ${to} of ${counted(count, "pulse")}` : "No pulses.";
    this.drawMarks();
  }

  #row(pulse) {
    const time = clock(pulse.time), verb = pulse.deleted ? "Restore" : "Delete", doubtful = Pulses.doubtful(pulse);
    const go = element("button", { className: "go", ariaLabel: `Show the pulse at ${time}` }, time);
    const options = DATA.pulses.names.map((name, k) => new Option(name, k, false, k === pulse.kind));
    const kind = element("select", { ariaLabel: `Kind of the pulse at ${time}`, disabled: pulse.deleted }, ...options);
    const remove = element("button", { ariaLabel: `${verb} the pulse at ${time}` }, verb);
    go.onclick = () => {
      this.pick(pulse);
      reveal();
    };
    kind.onchange = () => this.#edit([pulse], { kind: +kind.value });
    remove.onclick = () => this.#edit([pulse], { deleted: !pulse.deleted });
    const sure = pulse.given ? "given" : `${Math.floor(100 * pulse.confidence + 1e-4)}%`;
    const remark = element("small", {}, Pulses.change(pulse) || (doubtful ? "doubtful" : ""));
    const row = element("tr", {}, ...[[go], [kind], [sure, remark], [remove]].map((x) => element("td", {}, ...x)));
    row.classList.toggle("warned", doubtful);
    row.classList.toggle("deleted", pulse.deleted);
    row.classList.toggle("current", pulse === this.current);
    return row;
  }

  /** Make a pulse the current one, in the list and under the cursor. */
  pick(pulse, { zoom = true } = {}) {
    this.current = pulse;
    if (zoom) this.look.go(pulse.time, Math.min(this.look.span, PULSE_S));
    else this.look.point(pulse.time);
    this.list(pulse, this.#page);
  }

  #edit(pulses, values) {
    if (!pulses.length) return;
    this.pulses.edit(pulses, values);
    this.#changed();
    this.#showPage(this.#page);
  }

  #add() {
    this.current = this.pulses.add(Math.min(this.look.cursor, END - 1 / DATA.rate), +$("#new-kind").value);
    this.#changed();
    this.list(this.current);
  }

  #undo() {
    this.pulses.undo();
    this.#changed();
    this.list(null, this.#page);
  }

  #changed() {
    this.unsaved = $("#apply").hidden = true; // that command would apply an older table
    this.#showChanges();
  }

  #showChanges() {
    const counts = { deleted: 0, relabelled: 0, added: 0, "": 0 };
    for (const pulse of this.pulses.all) counts[Pulses.change(pulse)]++;
    const made = Object.entries(counts).filter(([name, count]) => name && count);
    const text = made.map(([name, count]) => `${count.toLocaleString("en")} ${name}`).join(", ");
    this.unsaved &&= made.length > 0;
    $("#changes").textContent = text ? `${text}; ${this.unsaved ? "not saved yet" : "saved"}.` : "No changes.";
    $("#undo").disabled = !this.pulses.canUndo;
  }

  #showCommand() {
    $("#command").textContent = `${DATA.command} ${shellWord(`events=${$("#saved-at").value.trim()}`)}`;
    $("#copy").textContent = "Copy the command";
  }

  /** Each save has a name of its own. A browser would rename a second file, and the command would apply the first. */
  #save() {
    const now = new Date(), stamp = new Date(now - now.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
    const name = `${$("#save").dataset.stem}-events-${stamp.replace(/[-:]/g, "").replace("T", "-")}.csv`;
    download(($("#save").dataset.name = name), "text/csv", this.pulses.csv());
    $("#saved-at").value = $("#saved-at").value.replace(/[^/\\]*$/, () => name);
    $("#apply").hidden = this.unsaved = false;
    this.#showChanges();
    this.#showCommand();
  }

  async #copy() {
    getSelection().selectAllChildren($("#command"));
    try {
      await navigator.clipboard.writeText($("#command").textContent);
      $("#copy").textContent = "Copied";
    } catch {
      $("#copy").textContent = "Selected: press Ctrl+C";
    }
  }

  /** A bar for each pulse, in its kind's colour, as high as its confidence. A deleted one is a cross. */
  drawMarks() {
    const pen = fitted($("#marks")), { width, height } = pen.canvas, unit = devicePixelRatio, { from, span } = this.look;
    Object.assign(pen, { font: `bold ${12 * unit}px sans-serif`, textAlign: "center" });
    for (const pulse of this.#inView()) {
      const x = ((pulse.time - from) / span) * width, half = unit * (pulse === this.current ? 2.5 : 1);
      const tall = height * (pulse.given ? 1 : 0.3 + 0.7 * pulse.confidence);
      pen.fillStyle = colourOf(pulse.kind);
      if (pulse.deleted) pen.fillText("×", x, height - 2 * unit);
      else pen.fillRect(x - half, height - tall, 2 * half, tall);
      if (Pulses.doubtful(pulse) && !pulse.deleted) pen.fillText("?", x + 7 * unit, 11 * unit);
    }
  }
}
