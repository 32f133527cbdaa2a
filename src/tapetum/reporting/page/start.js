drawOverview();
drawCurves();
listenToGain();
listenToControls();
restorePlace();
