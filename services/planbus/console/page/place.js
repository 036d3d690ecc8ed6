// The reader's place at each address: how far its panes were scrolled, and the row that was opened.
// Back, Forward and a reload return to it. A link leads to the top.

const [STORE, MAX_PLACES] = ["planbus.places", 50];
const main = document.querySelector("main");
const panes = () => [main, ...main.querySelectorAll(".scrolls, .entries, .panel")];
const rowTo = (href) => [...main.querySelectorAll("[data-row]")].find((row) => row.hash === href);
const isAbove = (element) => element.getBoundingClientRect().top < main.getBoundingClientRect().top;
const inSight = (element) => !isAbove(element) && element.getBoundingClientRect().top < innerHeight;

// The address on screen, the link of the row that was opened there, and the list whose page is being turned.
let shown = { address: "" };

const places = () => JSON.parse(sessionStorage.getItem(STORE) ?? "[]");

function save() {
  const { address, opened } = shown;
  if (!address) return;
  const row = rowTo(opened);
  const scrolls = panes().map((pane) => pane.scrollTop);
  const others = places().filter((place) => place.address !== address);
  const place = { address, opened, scrolls, rowInSight: Boolean(row) && inSight(row) };
  sessionStorage.setItem(STORE, JSON.stringify([place, ...others].slice(0, MAX_PLACES)));
}

/** Only an entry of the history that has been drawn before has a state. */
const returnedTo = () => history.state?.drawn && places().find((place) => place.address === location.hash);

/** The link of the row that the reader last opened from this address. */
export const openedRow = () => (shown.address === location.hash ? shown : returnedTo())?.opened;

/** Call it after each drawing. `isNewSubject` is false if only a filter, a page or a selection has changed. */
export function settlePlace(isNewSubject) {
  if (shown.address !== location.hash) {
    const [place, { turning }] = [returnedTo(), shown];
    shown = { address: location.hash, opened: place?.opened };
    if (place) restore(place);
    else if (isNewSubject) main.scrollTo(0, 0);
    else if (turning?.isConnected) toStart(turning);
  }
  if (!history.state?.drawn) history.replaceState({ ...history.state, drawn: true }, "");
}

function restore({ scrolls, opened, rowInSight }) {
  panes().forEach((pane, index) => (pane.scrollTop = scrolls[index] ?? 0));
  // Rows may have been added above it since.
  if (rowInSight) rowTo(opened)?.scrollIntoView({ block: "nearest" });
}

function toStart(list) {
  list.scrollTop = 0;
  const pane = list.parentElement.closest(".panel");
  const isHidden = pane && list.getBoundingClientRect().top < pane.getBoundingClientRect().top;
  if (isHidden || isAbove(list)) list.scrollIntoView({ block: "start" });
}

function onClick({ target }) {
  shown.opened = target.closest("[data-row]")?.hash ?? shown.opened;
  shown.turning = target.closest(".pager a")?.closest(".pager").parentElement;
}

main.addEventListener("click", onClick);
// The old view is still on screen when the address changes.
for (const type of ["hashchange", "pagehide"]) addEventListener(type, save);
