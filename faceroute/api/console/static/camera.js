// The webcam. It is on only while its preview is visible.

import { findElement } from "./dom.js";

const video = findElement("#camera-preview video");

const CAMERA_ERROR_MESSAGES = {
  NotAllowedError: "The camera is blocked. Allow it for this page in the browser's settings.",
  NotFoundError: "No camera was found.",
  NotReadableError: "Another program is using the camera.",
};

export async function toggleCamera() {
  if (video.srcObject) return stopCamera();
  if (!isSecureContext) throw new Error("Browsers allow the camera only over HTTPS or on localhost. Choose files instead.");
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "user", width: 1280 } });
  } catch (error) {
    throw new Error(CAMERA_ERROR_MESSAGES[error.name] ?? `The camera did not start: ${error.message}`);
  }
  // The operator may have left the view during the browser's permission prompt.
  if (!findElement("#task").checkVisibility()) return stopCamera();
  video.srcObject.getVideoTracks()[0].onended = stopCamera;
  await video.play();
  updateControls();
  findElement("#photo-inputs .capture").focus();
}

export function stopCamera() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
  updateControls();
}

const isCameraOn = () => Boolean(video.srcObject);

/** Returns the current frame as a JPEG file, at most `maxWidth` pixels wide. Throws if the camera is off. */
export async function takePhoto(maxWidth = Infinity) {
  if (!video.videoWidth || !isCameraOn()) throw new Error("The camera is off.");
  const scale = Math.min(1, maxWidth / video.videoWidth);
  const canvas = new OffscreenCanvas(Math.round(scale * video.videoWidth), Math.round(scale * video.videoHeight));
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  const jpeg = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
  return new File([jpeg], `Camera, ${new Date().toLocaleTimeString()}`, { type: jpeg.type });
}

function updateControls() {
  findElement("#task").classList.toggle("camera-on", isCameraOn());
  findElement("#toggle-camera").textContent = video.srcObject ? "Stop camera" : "Start camera";
}
