// What is being looked at lives in the address alone, so that reloading, Back and links all show the same.

const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function address(changes) {
  const entries = Object.entries({...currentView(), ...changes}).filter(([, value]) => value !== "");
  return `#${new URLSearchParams(entries)}`;
}

let lastGesture = null;

// The changes of one gesture, such as typing a word or dragging, make one entry in the history.
function go(changes, gesture = null) {
  if (gesture && gesture === lastGesture) history.replaceState(null, "", address(changes));
  else history.pushState(null, "", address(changes));
  lastGesture = gesture;
  browse();
}

addEventListener("popstate", () => {
  lastGesture = null;
  browse();
});
