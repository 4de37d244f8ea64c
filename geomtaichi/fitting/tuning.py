"""Every threshold of this folder. Lengths are in radii of the target, unless they say otherwise.

docs/fitting.md says how to try a change.
"""

import math

# The target: preparing.py

# How far from the rest a small piece of the target is stray. Shadows cut up a partial scan.
GAPS = {"both": 0.02, "target_to_mesh": 0.3, "mesh_to_target": math.inf}
FIRST_SAMPLES = 1000  # Enough to tell how far the mesh starts from the target.

# Its pieces: pieces.py

# Shares of the whole area: the most for a small piece, and for all stray ones together.
SMALL_PIECE, ALL_STRAYS = 0.05, 0.25
LINKS, LINK_LENGTH = 5, 1.5  # The neighbours that join a point to a piece, within so many of their radii.

# The start: placing.py

RIGID_SAMPLES, DENSE_SAMPLES, STARTS = 500, 5000, 24  # Points for a gap and for features, and turned starts.
# The mean gap under which no other pose is tried; and that over which a part may be in the
# wrong place.
ALIGNED, ROUGH = 1e-3, 0.05
RIGID_STEPS = 15  # The template is yet to bend, so its pose need not be exact.
FAR_DEGREES = 30  # A turn beyond what one start is sure to reach.
# The share of the gap that a far pose must leave: of a whole shape, and of a part that has not turned far.
WHOLE_GAIN, PART_GAIN = 0.7, 0.3
RIVAL_GAP = 1.6  # A half turn is tried if its rigid gap is under this multiple of the start's.
SYMMETRIC = 0.03  # The most by which a symmetry takes the template off itself.
TRIAL_STEPS, TRIAL_STIFFNESS = 8, (3, 0.1)  # Enough for limbs to follow, but not for details to melt.
GAP_WEIGHT = 3  # The strain that a remaining gap of one radius counts as.
AS_GOOD = 1.15  # Two starts whose costs are within this factor cannot be told apart.
POSE_RESIZES = 0.3  # A change of pose can explain this much of the logarithm of the size.
LEAST_THICKNESS = 1e-3  # The share of its variance that a flat shape keeps across itself.

# Coarse copies: levels.py

SMOOTHINGS, SMOOTHING_RATE = 6, 0.7  # Enough to blend the moves of neighbouring clusters.

# Stages, whose recipes are in schedules.py

REFERENCE_COUNT, STIFFEST = 2500, 4  # The vertices that `first` is for, and the most that it is scaled by.
ONE_LEVEL_STEPS = 0.8, 0.75  # The share of their steps that the rough and fine stage keep on the whole mesh.

# Pairs: pairs.py

# A pair's point-to-point weight, against 1 for point-to-plane.
VERTEX_TANGENTIAL, SAMPLE_TANGENTIAL = 0.03, 0.1
# Where outliers begin, in mean distances. A vertex far from the target usually lies over a hole or a
# concavity, and a large weight there folds the mesh. A sample far from the mesh is usually on a part that the
# mesh has yet to reach, and is hardly ever clutter if the target is a mesh.
VERTEX_SCALE, CLOUD_SCALE, MESH_SCALE = 5, 30, 200
WIDEST_SCALE = 0.5  # A scale that the caller gives is annealed down from this one.
FIRST_WIDENING = 6  # One that follows the mean distance starts so many times as wide.
LEAST_MEAN = 0.07  # Over sqrt(V), about a fiftieth of an edge. Without it, a box's corners would be outliers.
LEAST_SAMPLED = 1000  # A coarser mesh gets as many samples as one of so many vertices.
CLEAR_VOTE = 0.3  # The majority by which pairs must agree on which way the two surfaces face.

# Regularisers: regularizers.py

MEMBRANE = 0.03  # The weight of the squared edges, against 1 for bending.
LAST_TAUT = 0.3  # The pull on a bridge in the last stage, against 1 before. More of it makes thin faces.
# The weight of a template's Laplacian coordinates, against 1 for its edges. Noise needs firmer edges.
DETAILS, DETAILS_ON_CLOUD = 500, 100
DETAILED_COUNT = 4000  # That weight is for so many vertices or more. Coarser coordinates hold less detail.
DENSITY_RANGE, BRIDGE_WEIGHT = (0.1, 10), 15  # Bounds on an edge's weight, and its gain on a bridge.

# Thin faces: slivers.py

SLIVER_SINE = 0.24  # A face is thin if its least angle has a smaller sine: 14 degrees.

# Steps: descent.py

AT_REST = 1e-3  # The mean move across the surface under which a fit has settled.
STILL = 1e-6  # After a smaller one, the stiffness falls faster: a template that fits already ends soon.
HURRY = 8  # So many times as fast.
FADING = 5  # Momentum fades over the last fifth of a stage.
TOLERANCE, ITERATIONS, SLIDING_ITERATIONS = 0.03, 80, 30  # Of a step's linear solve.

# Crossings: guard.py

NEAR_CROSSING = 0.1  # How far a crossing that the mesh starts with may move.
IRONINGS = 6  # The rounds, each twice as long, after which a tangle is given up.
PATIENCE = 4  # The most steps between two tests.
MOST_SMOOTHED = 0.5  # Smoothing a larger share of the vertices would shrink the whole mesh.
HOLD_SPREAD = 1.5  # A neighbour is held by this times the mean hold round it.
TOUCHED, IRONING_RATE = 0.01, 0.8  # The least mean that grows a region, and a smoothing's step.

# MeshOptimizer: optimizer.py

RATE, STIFFNESS = 1, 2  # The defaults.
COARSEST = 0.17  # The first details, in radii of the starting mesh: a sphere of 500 vertices has such edges.
REFINED = 0.8  # After this share of the steps, the details are the finest.
LAST_RATE = 0.2  # Over the other steps the rate falls to this share.
REMESHINGS, REMESH_STEPS = 11, 2  # In all the planned steps, and the rounds of each.
MOMENTUM, FORGETTING = 0.8, 0.05  # Adam's first beta, and one less its second. The gradients change fast.
COST_REACH = 3  # The edges over which a cost is inferred from its slope.
# The area's gradient gives 1 / 6 on equilateral faces. It is doubled, as the inferred cost falls short.
TENSION = 1 / 3
UNJAMMING = 0.3  # The smoothing of a held vertex in a step. A full one can pinch a fin to a thread.
SMOOTHING_TOLERANCE = 0.1  # A tighter one fits no better.

# untangle, in radii of its mesh: scene.py and regrowth.py

WIDENING, WIDEST = 1.25, 100  # The smoothed region grows by this factor, until all in it is nearly a point.
FIRST_REACH = 0.5  # In strides.
SMOOTHED, SINKINGS = 0.5, 6  # A solid is smoothed over this share of the region, and sinks in so many steps.
PINNED, SHRINKING_TOLERANCE = 1e4, 1e-6  # The weight that holds the rest, and that solve's tolerance.
LONGEST_STRIDE = 0.1  # A stride is an edge, but no more than this.
CLEARANCE = 0.05  # Contacts aim at so many strides beyond the margin, as they are met only roughly.
SLOWER, FASTER = 0.7, 1.3  # Factors on the step after one that crossed, and after one that did not.
SLOWEST = 0.1  # The shortest step, in strides.
ARRIVED = 1e-12  # Rounding.
SOLID_REACH, SHEET_REACH = 30, 3  # How far a push spreads.
CONTACT_WEIGHT, CONTACT_DAMPING, CONTACT_TOLERANCE = 30, 1e-4, 1e-2  # Against 1 for an edge; of its solve.
ACTIVE_SETS = 4  # The most solves in a step.
GAIN, SETTLING, JAMMED = 0.01, 5, 40  # A share that is progress, and the steps without it if free, or if not.

# The verdict: quality.py

FOLD = 2 + 3**0.5  # |m + n|^2 for the unit normals of two faces that are 30 degrees from lying shut
# Shares of the diagonal: a gap that is large for any fit, and one that is large if most gaps are far smaller.
FAR, APART = 0.02, 0.01
# Bridges show on the mesh; blunt tips, on the target, are usual.
MOST_APART = {"mesh": 0.015, "target": 0.04}
STRAIN = 1.8  # Poses stretch or squeeze few edges by this factor, and wrong matches many.
MOST_STRAINED = 0.01  # The share of the edges' length that counts as few.
MOST_FAR, MOST_CLUTTER = 0.05, 0.5  # The share of a surface that may be far, and of a cluttered target.
LEAST_OVERLAP = 0.2  # One way, gaps past a border are left out if this share of the samples remains.
DEBRIS = 0.02  # A separate piece with more of the target's area is a part of it.
MOST_WEB = 0.002  # The share of the mesh that may stand off the target: a few faces at sharp corners.
OUTLYING = 8  # A gap of so many medians is no noise.
