// Prompts for the head turns of a liveness challenge, and records the response.

import { takePhoto } from "./camera.js";
import { findElement, setChildren } from "./dom.js";

const FRAMES_PER_POSE = 5;
const FRAME_INTERVAL_MILLISECONDS = 300;
const FRAME_WIDTH = 640;
const PROMPTS = { left: "← Turn to your left", right: "Turn to your right →", front: "Face the camera" };

const waitMilliseconds = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Returns the frames recorded while prompting for `turns`, each "left" or "right". */
export async function recordChallengeResponse(turns) {
  const prompt = findElement("#prompt");
  const frames = [];
  findElement("#camera-preview").scrollIntoView({ block: "nearest" });
  try {
    // The service uses the first frame as the neutral pose, so the subject gets time to face the camera.
    setChildren(prompt, PROMPTS.front);
    await waitMilliseconds(3 * FRAME_INTERVAL_MILLISECONDS);
    frames.push(await takePhoto(FRAME_WIDTH));
    for (const pose of turns.flatMap((turn) => [turn, "front"])) {
      setChildren(prompt, PROMPTS[pose]);
      for (let index = 0; index < FRAMES_PER_POSE; index++) {
        await waitMilliseconds(FRAME_INTERVAL_MILLISECONDS);
        frames.push(await takePhoto(FRAME_WIDTH));
      }
    }
  } finally {
    setChildren(prompt);
  }
  return frames;
}
