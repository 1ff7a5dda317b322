"""The network, its post-processing and its losses.

Shape letters, here and in ``training``:
B images; H, W the height and width of an image or feature map; A anchors; R regions of interest (RoIs);
N classified regions or detections; G ground-truth boxes; P bins along a side; K superclasses; C classifier outputs;
L active classes; E embedding width. Boxes are (x1, y1, x2, y2) in the pixels of the network input, and sizes are
(width, height). The attribute names of modules are keys of the stored format.
"""
