// What is being looked at lives in the address alone, so that reloading, Back and links all show the same.
// The place within a view is kept with its entry in the history.

const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  const entries = Object.entries({...currentView(), ...changes}).filter(([, value]) => value !== "");
  return `#${new URLSearchParams(entries)}`;
}

let lastGesture = null;
let restoring = false;

function keepPlace() {
  const cards = [...byId("groups").children];
  const focused = cards.findIndex(card => card.contains(document.activeElement));
  if (!restoring) history.replaceState({cards: cards.length, focused, top: scrollY}, "");
}

async function restorePlace() {
  const place = history.state;
  browse(place?.cards);
  if (!place) return location.hash.length > 1 && showCompletions();
  restoring = true;
  byId("groups").children[place.focused]?.querySelector("a").focus({preventScroll: true});
  scrollTo(0, place.top);
  await Promise.allSettled([...document.images].map(image => image.decode()));  // until then they have no height
  scrollTo(0, place.top);
  restoring = false;
}

// The changes of one gesture, such as typing a word or dragging, make one entry in the history.
function go(changes, gesture = null) {
  if (gesture && gesture === lastGesture) {
    history.replaceState(null, "", address(changes));
  } else {
    keepPlace();
    history.pushState(null, "", address(changes));
  }
  lastGesture = gesture;
  browse();
  keepPlace();
}

function showCompletions() {
  byId("completions").focus({preventScroll: true});
  byId("completions").scrollIntoView();
}

// A link to another view. Its address is there for a new tab.
function link(changes, title, text) {
  const node = make("a", {href: address(changes), title}, text);
  node.onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
    showCompletions();
  };
  return node;
}

history.scrollRestoration = "manual";
addEventListener("scrollend", keepPlace);
addEventListener("popstate", () => {
  lastGesture = null;
  restorePlace();
});
