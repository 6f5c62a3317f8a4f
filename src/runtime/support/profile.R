# Plots go to PNG files in the workspace, instead of Rplots.pdf.
options(device = function(...) grDevices::png("/sandbox/figure-%d.png", width = 800, height = 600, res = 96))
