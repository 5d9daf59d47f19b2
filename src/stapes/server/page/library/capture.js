// Runs on the audio thread, and hands over 16-bit samples ten times a second.
class Capture extends AudioWorkletProcessor {
  samples = [];
  isOn = true;

  constructor() {
    super();
    this.port.onmessage = () => this.handOver(true);
  }

  process([[channel = []]]) {
    for (const value of channel) this.samples.push(Math.max(-1, Math.min(1, value)) * 32767);
    if (this.isOn && this.samples.length >= sampleRate / 10) this.handOver(false);
    return this.isOn;
  }

  handOver(isLast) {
    this.port.postMessage({ samples: Int16Array.from(this.samples), isLast });
    this.samples = [];
    this.isOn = !isLast;
  }
}

registerProcessor("capture", Capture);
