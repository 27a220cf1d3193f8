// Users' text reaches the page through textContent and attributes alone.
const $ = (selector, root = document) => root.querySelector(selector);
const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
const isSystemFile = (name) => /^(\.|thumbs\.db$|desktop\.ini$|__macosx$)/i.test(name);
const excludeSystemFiles = (files) => files.filter((file) => !isSystemFile(file.name));
const MAX_RESULT_COUNT = 50;

const classLabels = new Set(); // In the page's order, including classes that have no examples yet.
let jobQueue = Promise.resolve();

async function sendRequest(method, path, query = {}, file = null) {
  const body = file && new FormData();
  body?.append("file", file);
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, body }).catch(() => {
    throw new Error(`${file ? `${file.name}: not sent, or too large. ` : ""}Is handful serve still running?`);
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(file && !error.includes(file.name) ? `${file.name}: ${error}` : error);
}

function showAlert({ message }) {
  $("#alerts ul").append(Object.assign(document.createElement("li"), { textContent: message }));
  $("#alerts").hidden = false;
}

// Jobs run one at a time, in order. An item that fails does not stop the others.
function enqueueJob(description, pendingItems, processItem) {
  jobQueue = jobQueue.then(async () => {
    $("#progress").hidden = false;
    const items = await pendingItems;
    for (const [index, item] of items.entries()) {
      const counter = items.length > 1 ? ` ${index + 1} of ${items.length}` : "";
      $("#progress").textContent = `${description}${counter}…`;
      await processItem(item).catch(showAlert);
    }
    renderState(await sendRequest("GET", "classes"));
  }).catch(showAlert).finally(() => ($("#progress").hidden = true));
}

async function listFiles(entry) {
  if (isSystemFile(entry.name)) return [];
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader();
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const files = [];
  for (let batch; (batch = await readBatch()).length; ) {
    for (const child of batch) files.push(...(await listFiles(child)));
  }
  return files;
}

function bindDropZone(zone, onFiles) {
  $("input", zone).onchange = ({ target }) => {
    onFiles(excludeSystemFiles([...target.files]));
    target.value = "";
  };
  zone.ondragover = () => zone.classList.add("drag-over");
  zone.ondragleave = () => zone.classList.remove("drag-over");
  zone.ondrop = ({ dataTransfer }) => {
    zone.classList.remove("drag-over");
    const fileLists = [...dataTransfer.items].filter((item) => item.kind === "file").map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry ? listFiles(entry) : [item.getAsFile()];
    });
    onFiles(Promise.all(fileLists).then((lists) => excludeSystemFiles(lists.flat())));
  };
}

function createExampleTile(label, { id, name }) {
  const tile = cloneTemplate("#example");
  const image = Object.assign($("img", tile), { src: `examples/${id}`, alt: name, title: name });
  image.onerror = () => image.replaceWith(name);
  $("button", tile).ariaLabel = `Remove ${name}`;
  $("button", tile).onclick = () => enqueueJob("Removing", [id], () => sendRequest("DELETE", "examples", { label, id }));
  return tile;
}

async function addExample(label, file) {
  const { moved = [], notes = [] } = await sendRequest("POST", "examples", { label }, file);
  for (const { name, from } of moved) {
    showAlert({ message: `${file.name} is the same image as ${name} in "${from}", so it has moved to "${label}".` });
  }
  for (const message of notes) showAlert({ message });
}

function createClassCard(label) {
  const card = Object.assign(cloneTemplate("#class-card"), { label });
  $("h3", card).textContent = label;
  bindDropZone(card, (files) => enqueueJob("Learning", files, (file) => addExample(label, file)));
  $("button", card).onclick = () => {
    if (card.count && !confirm(`Remove "${label}" and its examples?`)) return;
    enqueueJob("Removing", [label], async () => {
      if (card.count) await sendRequest("DELETE", "examples", { label });
      classLabels.delete(label);
      card.remove();
    });
  };
  $("#classes").append(card);
  return card;
}

// A card is updated, never replaced, since its file dialog may be open.
function renderClassCard(label, { count = 0, examples = [] } = {}) {
  const card = [...$("#classes").children].find((child) => child.label === label) ?? createClassCard(label);
  $(".note", card).textContent = count === 1 ? "1 example" : `${count} examples`;
  const ids = examples.map(({ id }) => id).join();
  if (card.ids !== ids) {
    $(".examples", card).replaceChildren(...examples.map((example) => createExampleTile(label, example)));
  }
  Object.assign(card, { count, ids });
}

function renderLabelOptions(select) {
  const selectedLabel = select.value;
  const options = [...classLabels].map((label) => new Option(label, label));
  select.replaceChildren(new Option("Wrong? It is…", ""), ...options);
  select.value = classLabels.has(selectedLabel) ? selectedLabel : "";
}

function renderState({ classes, ready, unsaved, accuracy }) {
  const classesByLabel = new Map(classes.map((entry) => [entry.label, entry]));
  for (const label of classesByLabel.keys()) classLabels.add(label);
  for (const label of classLabels) renderClassCard(label, classesByLabel.get(label));
  document.querySelectorAll("#results select").forEach(renderLabelOptions);
  $("#accuracy").textContent = ready
    ? accuracy.join("\n")
    : "Name at least two classes and give each some images. Five or more work best.";
  $("#download").disabled = !ready;
  $("#unsaved").hidden = !(ready && unsaved);
}

function renderPrediction(card, { picture, heat_map, label, confidence, unknown }) {
  $(".image", card).src = picture;
  // A user's own network may have no heatmap.
  if (heat_map) $(".heatmap", card).src = heat_map;
  else $(".heatmap", card).style.visibility = "hidden";
  $("h3", card).textContent = label;
  // The confidence is conditional on a known class, so it does not apply to an unknown image.
  Object.assign($("meter", card), { value: confidence, hidden: unknown });
  $(".confidence", card).textContent = unknown ? "nearest class" : `${Math.round(100 * confidence)}% sure`;
  $(".unknown", card).hidden = !unknown;
}

async function predictImage(file) {
  const card = cloneTemplate("#result-card");
  renderPrediction(card, await sendRequest("POST", "explain", {}, file));
  $(".name", card).textContent = file.name;
  renderLabelOptions($("select", card));
  $("form", card).onsubmit = (event) => {
    event.preventDefault();
    const label = $("select", card).value;
    enqueueJob("Learning", [file], async () => {
      await sendRequest("POST", "examples", { label }, file);
      $(".name", card).textContent = `${file.name} is now an example of ${label}.`;
      renderPrediction(card, await sendRequest("POST", "explain", {}, file));
    });
  };
  $("#results").prepend(card);
  $("#results").children[MAX_RESULT_COUNT]?.remove();
}

$("#new-class").onsubmit = (event) => {
  event.preventDefault();
  const label = $("#new-class input").value.trim().normalize();
  event.target.reset();
  if (!label || classLabels.has(label)) return;
  classLabels.add(label);
  renderClassCard(label);
  document.querySelectorAll("#results select").forEach(renderLabelOptions);
};
$("#download").onclick = () => {
  jobQueue = jobQueue.then(() => {
    Object.assign(document.createElement("a"), { href: "model", download: "" }).click();
    $("#unsaved").hidden = true;
  });
};
$("#alerts button").onclick = () => {
  $("#alerts ul").replaceChildren();
  $("#alerts").hidden = true;
};
// The browser would otherwise navigate to a file that is dropped outside a drop zone.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
bindDropZone($("#query-zone"), (files) => enqueueJob("Looking", files, predictImage));
$("#progress").textContent = "Loading…";
enqueueJob("Loading", [], null);
