// The pictures of the message that is being written. A picture is {name, url}, with its file in a data: URL.

import { element } from "./answer.js";

const [tray, notice] = ["pictures", "notice"].map((id) => document.getElementById(id));

export const picture = ({ name, url }) => Object.assign(document.createElement("img"), { alt: name, src: url });

/** A message's content for the chat API. Most models have learnt to see the pictures before the words. */
export function content(pictures, text) {
  if (!pictures.length) return text;
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

export class Attachments {
  all = [];
  #reading = Promise.resolve();

  /** `whyNot` says what keeps a file from being added, if anything does. Files are added in the order given. */
  add(files, whyNot) {
    const read = async (list) => {
      const problems = [];
      for (const file of list) {
        try {
          const problem = whyNot(file);
          if (problem) throw new Error(problem);
          const url = await dataUrl(file);
          this.all.push({ name: file.name, url });
        } catch (error) {
          problems.push(`${file.name} was not added. ${error.message}`);
        }
      }
      this.show(this.all, problems.join("\n"));
    };
    this.#reading = this.#reading.then(read.bind(null, [...files]));
  }

  show(pictures, problem = "") {
    this.all = pictures;
    Object.assign(notice, { textContent: problem, hidden: !problem });
    tray.replaceChildren(...pictures.map((one) => this.#thumbnail(one)));
  }

  #thumbnail(one) {
    const [item, remove] = [document.createElement("li"), element("button", "", "×")];
    Object.assign(remove, { type: "button", ariaLabel: `Remove ${one.name}` });
    remove.addEventListener("click", () => {
      this.show(this.all.filter((other) => other !== one));
      document.getElementById("prompt").focus();
    });
    item.append(picture(one), remove);
    return item;
  }
}

/** The file goes as it is, since the server turns and scales it as the model needs. */
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error("It cannot be read.")));
    reader.readAsDataURL(file);
  });
}
