drawOverview();
drawCurves();
listenToControls();
browse();
if (location.hash.length > 1) byId("completions").scrollIntoView();
