// Keeps a live page in touch with whichever job is on its port.
//
// A visible tab asks every few seconds. Any tab also holds one answer open, to which the job adds a view at each finding
// and as it ends. So a hidden tab costs the job next to nothing, and still learns how it ended.

const REFRESH_MS = 3000;
const RETRY_MS = 1000;
const PATIENCE_MS = 20000;

class Connection {
  // `heard` gets each view, or null when nobody answers; `refused` is called where a token is wanted.
  constructor(heard, refused) {
    Object.assign(this, { heard, refused });
    const given = new URLSearchParams(location.hash.slice(1) || location.search).get("token");
    if (given) {
      this.token = given;
      history.replaceState(null, "", location.pathname);
    }
  }

  // Kept for this tab alone. A cookie would also go to every other server on the host.
  get token() {
    return sessionStorage.getItem("token");
  }

  set token(value) {
    sessionStorage.setItem("token", value.trim());
  }

  start() {
    const forever = async (work, pause) => {
      for (;;) {
        await work();
        await new Promise((resolve) => setTimeout(resolve, pause));
      }
    };
    forever(() => this.listen(), RETRY_MS);
    setTimeout(() => forever(() => document.hidden || this.ask(), REFRESH_MS), REFRESH_MS);
    document.addEventListener("visibilitychange", () => document.hidden || this.ask());
  }

  async get(path, signal, method = "GET") {
    // A header holds bytes.
    const token = this.token && String.fromCharCode(...new TextEncoder().encode(this.token));
    const headers = { "X-Gradwatch": "1", ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(path, { cache: "no-store", signal, method, headers });
    if (response.status === 401) this.refused(Boolean(token));
    if (!response.ok) throw new Error((await response.text()).trim());
    return response;
  }

  async post(path) {
    return (await this.get(path, AbortSignal.timeout(PATIENCE_MS), "POST")).json();
  }

  async ask() {
    this.heard(await this.get("view.json", AbortSignal.timeout(PATIENCE_MS)).then((response) => response.json()).catch(() => null));
  }

  async listen() {
    try {
      const reader = (await this.get("views.jsonl")).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", part; !(part = await reader.read()).done;) {
        const lines = (rest + part.value).split("\n");
        rest = lines.pop();
        lines.filter(Boolean).slice(-1).forEach((line) => this.heard(JSON.parse(line)));
      }
    } catch {
      // A proxy or a full server may have cut it off, so only another question shows whether the job has gone.
    }
    await this.ask();
  }
}
