// The ways in for files: the file chooser, a drop anywhere on the page, and a recording to transcribe again.
import { $ } from "../dom.js";

export function setUpFiles(onFiles) {
  $("choose").onclick = () => $("file").click();
  $("file").onchange = () => {
    onFiles([...$("file").files]);
    $("file").value = ""; // So that the same file can be chosen again, with other settings.
  };
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dragging");
    onFiles([...event.dataTransfer.files]);
  };
  $("again-start").onclick = () => onFiles([offered]);
  $("again-cancel").onclick = () => {
    offerAgain(null);
    $("choose").focus();
  };
}

let offered = null;

// Shows `file` in place of the drop zone, so that the settings can be changed first.
export function offerAgain(file) {
  offered = file;
  $("again").hidden = !file;
  $("drop").hidden = Boolean(file);
  $("again-name").textContent = file?.name ?? "";
}

export function showStartError(message) {
  $("start-error").textContent = message;
  $("start-error").hidden = !message;
}
