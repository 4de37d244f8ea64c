"""Every threshold of `register`. Lengths are in radii of the smaller shape.

docs/registration.md says how to try a change.
"""

# Steps: descent.py

LEAST_SCALE = 1e-4  # In radii. It keeps the weights finite on exact data.
NEAR = 0.08  # The robust scale from which a pose that is about right starts.
LEAST_TOLERANCE = 0.006  # A model may differ this much from what was scanned, however clean the scan.
# Markers have no normals to confirm a pose. Within a wide tolerance they would fit a surface anywhere.
MOST_TOLERANCE, MOST_FOR_MARKERS = 0.15, 0.03
ROUNDINGS_IN_SCALE, ROUNDINGS_ON_FACE = 4, 64  # The least robust scale, and how far a face reaches.
AT_REST = 0.1  # A step under this share of the least scale has settled, whatever its standard error.

# Proposals: search.py

FEW, SOME, SAMPLE, MANY = 200, 512, 2048, 16_384  # The points of each stage.
MIDDLE, FAR = 0.16, 0.4  # Wide robust scales to start from, in units of the smaller shape's radius.
FINALISTS = 4  # The proposals of a lot that are refined and judged.
TURNED_OVER = -0.9  # The cosine between a plane's two normals.
CELLS = 1000, 2500, 400  # How finely the smaller shape is cut for its features, in the order of trying.
QUICK_STEPS, FINALIST_STEPS = 15, 40  # The most that proposals get, at each stage.
SETTLING_STEPS, SETTLING_DAMPING = 2, 0.05  # For a scan that is left where it was.
CLEARLY_BETTER = 0.05  # The gain in quality for which the guess is given up.
SPARSE, IRREGULAR = 0.006, 0.7  # For lone points: the least spacing, and the most between its quartiles.

# Matches of local shape: features.py

MOST_CELLS = 6000  # On the larger shape.
DESCRIPTOR_RADIUS, DESCRIPTOR_NEIGHBORS = 4.5, 80  # Of a descriptor, in cells.
# The matches that are compared, those that start a group, a group's size, and the poses that are proposed.
MATCHES, SEEDS, GROUP, POSES = 1500, 100, 16, 8
ALL_PAIRS = 45  # With so few points on each side, every pair is a match.
MARKER_CELL = 0.1  # Markers match to within this share of their spacing.
AREA_SAMPLE, LOCAL, NORMAL_NEIGHBORS = 2000, 8, 10  # Points for the area, a density, and a normal.
FARTHEST = 1e5  # The furthest point that is kept, in radii.
COMMON_SAMPLE, MOST_PARTNERS = 200, 3  # The descriptors that tell which are common, and each one's matches.

# The evidence for a pose: verdict.py

BAND = 4  # Points within this many tolerances of the target could have fitted it.
LEAST_OVERLAP = 0.08  # A smaller share of a scan can fit anywhere by chance.
LEAST_CONTACT = 0.7  # Gaussian noise gives 0.94, and surfaces that cross give 0.25.
MOST_DOUBT = 0.005  # The standard error of the pose in its loosest direction, over the radius.
FEW_POINTS, SHARE_OF_FEW = 30, 0.55  # So many points must fit, or this share of a scan that has too few.
# The agreement that is needed: a line that falls with the overlap, between two bounds.
AGREEMENT, AGREEMENT_SLOPE, AGREEMENT_RANGE = 0.85, 0.5, (0.55, 0.8)
AGREEMENT_STEP = 0.025  # It is measured to within this.
HEADROOM = 1.3  # The tolerance over the scale that the residuals ask for.
NOISY_NORMALS = 0.0125  # In a scan with more noise, the normals would only blur a mesh's.
CHANCE, MOST_CHANCE = 4, 0.3  # Noise may explain this over sqrt(points) of the resistance, up to a bound.
NOT_A_LINE = 0.95  # The share of a scan's spread that counts, so that rolling a line still moves it.
PARALLEL = 0.95  # The cosine between two normals of one face.
FULL_CONTACT, CONTACT_NOISE = 0.93, 0.03  # What Gaussian noise gives, and how much that varies.
OFF, OVER = 2, 0.4  # A point is off the target from so many tolerances, and over it up to so many radii.

# Other poses: rivals.py

APART = 0.25  # Poses this far apart are different answers.
CHALLENGES = 3  # The most times that a rival takes a pose's place and is challenged in turn.
RIVAL_POINTS, RIVAL_STEPS = 128, 6  # Enough to tell whether a turned pose is worth refining.
RIVAL_SCALE = 0.3  # The robust scale from which it starts, in radii.
PROMISING = 0.8  # The share of a pose's close points that a rival needs to be refined.
TURNS, SAME_SPREAD = 12, 0.1  # Turns about an axis are tried if they change the covariance by less.
SPIRAL = 48  # The starts that are added where the pose was found from afar and leaves some of the scan off.
SIGNIFICANT = 4  # Standard errors by which one pose must beat another on the same points.
TIED = 2  # A rival that is worse by fewer fits as well.
SMALL_OVERLAP, TINY_OVERLAP = 0.4, 0.15  # Under the first, many places fit. Under the second, any may.
MOST_LEFT = 0.4  # Of a small overlap: the most of the scan that may lie over the target and off it.
NONE_LEFT = 0.03  # The share of the scan that may lie so without a wider search.
MOST_RUNNING_ON = 0.01  # The share of the scan that may continue a closed target's face beyond its edge.
AS_GOOD, BETTER = 0.95, 1.03  # A rival's overlap, against that of a far pose and of a near one.
ASYMMETRIC = 0.002  # The share of a target that a symmetry of it may leave off itself.
