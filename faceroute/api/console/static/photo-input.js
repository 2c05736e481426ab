// A labelled input for photos. It measures each photo's quality when it is added, so an unusable one is reported early.

import * as api from "./api.js";
import { takePhoto } from "./camera.js";
import { createElement, createMutedText, createSmallButton, findElement, setChildren, showError } from "./dom.js";
import { formatCount } from "./format.js";

// Quality requests are serialized, because many concurrent uploads would exceed the service's limit per key.
let measurementQueue = Promise.resolve();

const showTaskError = (message) => showError(findElement("#task"), message);

export class PhotoInput {
  entries = [];

  /**
   * If `capacity` is 1, a new photo replaces the previous one. `onChange` is called when photos are added or removed,
   * and `onMeasured` when a photo's quality arrives.
   */
  constructor(label, capacity, { onChange, onMeasured }) {
    Object.assign(this, { label, capacity, onChange, onMeasured });
    this.element = findElement("#photo-input-template").content.firstElementChild.cloneNode(true);
    setChildren(findElement("legend", this.element), label);
    this.initializeFileChooser();
    this.initializeDropZone();
    findElement(".capture", this.element).onclick = () =>
      takePhoto().then((photo) => this.addPhotos([photo]), (error) => showTaskError(error.message));
  }

  get photos() {
    return this.entries.map((entry) => entry.file);
  }

  /** Adds all of `files`, or shows an error and adds none if they exceed the capacity. */
  addPhotos(files) {
    if (!files.length) return;
    const photoCount = files.length + (this.capacity > 1 ? this.entries.length : 0);
    if (photoCount > this.capacity) {
      showTaskError(`"${this.label}" has room for ${formatCount(this.capacity, "photo")}, and that would be ${photoCount}. None was added.`);
      return;
    }
    if (this.capacity === 1) this.removePhotos(this.photos);
    for (const file of files) {
      const entry = { file, url: URL.createObjectURL(file), status: createMutedText("Measuring…") };
      entry.row = this.renderRow(entry);
      this.entries.push(entry);
      findElement("ul", this.element).append(entry.row);
      measurementQueue = measurementQueue.then(() => this.measureQuality(entry));
    }
    this.onChange();
  }

  removePhotos(files) {
    for (const entry of this.entries.filter(({ file }) => files.includes(file))) {
      URL.revokeObjectURL(entry.url);
      entry.row.remove();
    }
    this.entries = this.entries.filter(({ file }) => !files.includes(file));
    this.onChange();
  }

  initializeFileChooser() {
    const fileInput = findElement("input", this.element);
    fileInput.multiple = this.capacity > 1;
    fileInput.ariaLabel = `Files for ${this.label}`;
    fileInput.onchange = () => {
      this.addPhotos([...fileInput.files]);
      fileInput.value = ""; // Otherwise selecting the same file again would fire no change event.
    };
    this.chooserButton = findElement(".file-chooser", this.element);
    this.chooserButton.onclick = () => fileInput.click();
    setChildren(this.chooserButton, this.capacity > 1 ? "Choose files" : "Choose file");
  }

  initializeDropZone() {
    this.element.ondragover = () => this.element.classList.add("drag-over");
    this.element.ondragleave = () => this.element.classList.remove("drag-over");
    this.element.ondrop = (event) => {
      event.preventDefault();
      event.stopPropagation();
      this.element.classList.remove("drag-over");
      this.addPhotos([...event.dataTransfer.files]);
    };
  }

  renderRow(entry) {
    // The service decodes formats that browsers cannot display, such as HEIC. Those get a placeholder.
    const preview = createElement("img", { src: entry.url, alt: "", onerror: () => (preview.src = "icon.svg") });
    const removeEntry = () => {
      this.removePhotos([entry.file]);
      this.chooserButton.focus();
    };
    const description = createElement("div", {}, createElement("p", {}, entry.file.name), entry.status);
    const removeButton = createSmallButton("Remove", removeEntry, { ariaLabel: `Remove ${entry.file.name}` });
    return createElement("li", {}, preview, description, removeButton);
  }

  async measureQuality(entry) {
    if (!this.entries.includes(entry)) return; // It was removed while it was queued.
    const result = await api.measureQuality(entry.file).catch((error) => ({ reasons: [error.message] }));
    entry.quality = result.quality;
    entry.status.classList.add(result.usable ? "success" : "warning");
    if (result.usable) setChildren(entry.status, "Usable", result.treatments.length > 0 && `, after: ${result.treatments.join(", ")}`);
    else setChildren(entry.status, result.reasons.join("; "));
    this.onMeasured();
  }
}
