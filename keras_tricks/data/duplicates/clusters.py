"""Joins near-duplicates into the clusters that no split divides."""

from typing import Any, NamedTuple

import numpy as np

from keras_tricks.augment.targets import convert_labels
from keras_tricks.data.duplicates.alignment import Thumbnails, compute_unaligned_distances, is_comparable
from keras_tricks.data.duplicates.index import Matches, NearDuplicateIndex

_MAX_SEARCH_ROUNDS = 10  # Each round at least halves the number of components that are still growing.
# A chain of similar images is divided if it exceeds one of these fractions, of a class or of all images.
_MAX_CLASS_FRACTION, _MAX_TOTAL_FRACTION = 2 / 3, 1 / 3
_MIN_CHAIN_SIZE = 16  # Images. A component of up to this size does not count as a chain.
_COMPACTNESS_SAMPLE_SIZE = 12  # Images that are compared with one member, to distinguish copies from a chain.
# Consecutive frames are much closer than arbitrary members of their chain. Above this ratio, they are look-alikes.
_MAX_SEQUENCE_DISTANCE_RATIO = 0.2
_PIECES_PER_CLASS = 10  # A divided chain gives pieces that are small enough for a 10% validation split.
# Linked groups that exceed this fraction of all images are divided into about this many pieces.
_MAX_JOINED_FRACTION, _PIECES_PER_JOINED_GROUP = 1 / 2, 5


class Clusters(NamedTuple):
    ids: np.ndarray
    """The cluster ID of each image."""
    warning: str | None = None
    """Describes the clusters that were divided, if any."""


def find_clusters(
    x: np.ndarray, labels: np.ndarray, first_occurrences: np.ndarray, subset: Any = None, groups: Any = None
) -> Clusters:
    """Return the connected components of the near-duplicate relation, divided where they would prevent a split.

    Args:
        x: The images, channels last or first. Any other array has no near-duplicates.
        labels: A class index for each image.
        first_occurrences: For each image, the index of the first identical one.
        subset: The indices of the images that will be split. By default all.
        groups: A value for each image. Groups are never divided, so they take precedence over near-duplicates.
    """
    if x.ndim == 4 and not is_comparable(x):
        x = np.moveaxis(x, 1, -1)
    indices = np.arange(len(x)) if subset is None else np.arange(len(x))[np.asarray(subset)]
    distinct_indices, first_positions = np.unique(first_occurrences[indices], return_index=True)
    if len(distinct_indices) < 2 or not is_comparable(x):
        return Clusters(first_occurrences)
    thumbnails, labels = Thumbnails(x, distinct_indices), labels[indices[first_positions]]
    matches, components, threshold = _find_spanning_matches(thumbnails)

    messages = []
    if (is_oversized := _find_oversized_components(components, labels, thumbnails, threshold)).any():
        sizes = np.minimum(np.bincount(labels)[labels], np.bincount(components)[components])
        max_sizes = np.where(is_oversized, sizes // _PIECES_PER_CLASS, len(labels))
        if count := _count_sequence_images(components, is_oversized, matches, thumbnails, threshold):
            messages.append(
                f"{count:,} images form sequences of near-duplicates, such as video frames, that are too "
                "large to keep in one split. They were divided, so the validation score may be too high."
            )
        matches = _limit_component_sizes(matches, np.arange(len(labels)), max_sizes)
    if groups is not None:
        match_count = len(matches.queries)
        matches = _limit_group_links(matches, join_groups(groups, first_occurrences)[distinct_indices], labels)
        if match_count > len(matches.queries):
            messages.append(
                "Near-duplicates link most of the groups into one, which could not be split. "
                f"{match_count - len(matches.queries):,} pairs are not linked, so the score may be too high."
            )
    cluster_ids = np.arange(len(x))
    cluster_ids[distinct_indices] = len(x) + _merge_components(np.arange(len(distinct_indices)), matches).astype(int)
    return Clusters(cluster_ids[first_occurrences], " ".join(messages) or None)


def join_groups(groups: Any, representatives: np.ndarray) -> np.ndarray:
    """Return an index from 0 for each image's group. Groups whose images share a representative become one."""
    values = convert_labels("groups", np.asarray(groups), len(representatives)).reshape(len(representatives))
    # Objects are compared as text, since a pandas column may mix strings with NaN.
    indices = np.unique(values.astype(str) if values.dtype.hasobject else values, return_inverse=True)[1]
    if np.array_equal(indices, indices[representatives]):
        return indices
    return _find_connected_components(indices, indices[representatives], int(indices.max()) + 1)[indices].astype(int)


def _find_spanning_matches(thumbnails: Thumbnails) -> tuple[Matches, np.ndarray, float]:
    """Return matches that span each component, the component of each image, and the distance threshold."""
    index, components = NearDuplicateIndex(thumbnails), np.arange(len(thumbnails), dtype="int32")
    threshold = index.calibrate_threshold(thumbnails, components)
    # As in Borůvka's algorithm, each round links every component that has just grown to its nearest other ones.
    active_indices, matches_by_round = np.arange(len(thumbnails)), []
    for _ in range(_MAX_SEARCH_ROUNDS):
        matches_by_round.append(matches := index.find_matches(thumbnails, active_indices, threshold, components))
        if not len(matches.queries):
            break
        components = _merge_components(components, matches)
        active_indices = np.flatnonzero(np.isin(components, components[matches.queries]))
    return Matches(*map(np.concatenate, zip(*matches_by_round, strict=True))), components, threshold


def _find_connected_components(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Return the component of each node of the undirected graph with edges from `sources` to `targets`."""
    from scipy import sparse

    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def _merge_components(components: np.ndarray, matches: Matches) -> np.ndarray:
    if not len(matches.queries):
        return components
    sources, targets = components[matches.queries], components[matches.references]
    return np.asarray(_find_connected_components(sources, targets, components.max() + 1)[components])


def _find_oversized_components(
    components: np.ndarray, labels: np.ndarray, thumbnails: Thumbnails, threshold: float
) -> np.ndarray:
    """Return for each image whether its component must be divided.

    That applies to a chain that contains most of a class or much of the data. The copies of one image stay together
    however many they are, unless most classes consist of nothing else.
    """
    component_sizes, class_sizes = np.bincount(components), np.bincount(labels)
    pair_keys, pair_counts = np.unique(components.astype("int64") * len(class_sizes) + labels, return_counts=True)
    pair_components, pair_classes = np.divmod(pair_keys, len(class_sizes))
    is_dominant = pair_counts > _MAX_CLASS_FRACTION * class_sizes[pair_classes]
    fills_class = is_dominant & (pair_counts > 1) & (pair_counts >= class_sizes[pair_classes] - 1)
    is_degenerate = 2 * fills_class.sum() > np.sum(class_sizes > 1)
    oversized = set(pair_components[fills_class].tolist()) if is_degenerate else set()
    candidates = {*pair_components[is_dominant & (pair_counts > _MIN_CHAIN_SIZE)].tolist()}
    candidates |= {*np.flatnonzero(component_sizes > max(_MAX_TOTAL_FRACTION * len(labels), _MIN_CHAIN_SIZE)).tolist()}
    for component in candidates - oversized:
        if _estimate_spread(thumbnails, np.flatnonzero(components == component)) > threshold:
            oversized.add(component)
    return np.isin(components, list(oversized))


def _estimate_spread(thumbnails: Thumbnails, members: np.ndarray) -> float:
    """Return the upper quartile of the distances from one random member of a component to a sample of the others."""
    members = np.random.default_rng(0).permutation(members)
    distances = compute_unaligned_distances(thumbnails, members[1 : _COMPACTNESS_SAMPLE_SIZE + 1], members[0])
    return float(np.quantile(distances, 0.75))


def _count_sequence_images(
    components: np.ndarray, is_oversized: np.ndarray, matches: Matches, thumbnails: Thumbnails, threshold: float
) -> int:
    """Count the images of the oversized components, except for chains of look-alikes, whose division leaks nothing."""
    image_count = 0
    for component in np.unique(components[is_oversized]):
        members = np.flatnonzero(components == component)
        spread = _estimate_spread(thumbnails, members)
        link_distance = np.median(matches.distances[components[matches.queries] == component])
        is_chain = len(members) > _MIN_CHAIN_SIZE and spread > threshold
        if not is_chain or link_distance <= _MAX_SEQUENCE_DISTANCE_RATIO * spread:
            image_count += len(members)
    return image_count


def _limit_group_links(matches: Matches, groups: np.ndarray, labels: np.ndarray) -> Matches:
    """Return `matches`, without the weakest if they join groups into most of the data or of most classes."""
    components, class_sizes = _merge_components(groups, matches), np.bincount(labels)
    sizes = np.bincount(components)[components]
    _, pair_indices, pair_counts = np.unique(
        components.astype("int64") * len(class_sizes) + labels, return_inverse=True, return_counts=True
    )
    is_linked = sizes > np.bincount(groups)[groups]
    is_dominant = is_linked & (pair_counts[pair_indices] > _MAX_CLASS_FRACTION * class_sizes[labels])
    is_degenerate = 2 * len(np.unique(labels[is_dominant])) > np.count_nonzero(class_sizes)
    is_oversized = is_linked & (sizes > _MAX_JOINED_FRACTION * len(labels)) | is_dominant & is_degenerate
    if not is_oversized.any():
        return matches
    max_sizes = np.where(np.isin(components, components[is_oversized]), sizes // _PIECES_PER_JOINED_GROUP, len(labels))
    return _limit_component_sizes(matches, groups, max_sizes)


def _limit_component_sizes(matches: Matches, nodes: np.ndarray, max_sizes: np.ndarray) -> Matches:
    """Return the matches that Kruskal's algorithm accepts, if no component may exceed its images' `max_sizes`.

    Images with the same value in `nodes` begin as one component.
    """
    from scipy.cluster.hierarchy import DisjointSet

    sizes = np.bincount(nodes)
    components, is_accepted = DisjointSet(range(len(sizes))), np.zeros(len(matches.queries), bool)
    for index in np.argsort(matches.distances, kind="stable").tolist():
        query, reference = matches.queries[index], matches.references[index]
        query_root, reference_root = components[int(nodes[query])], components[int(nodes[reference])]
        merged_size = sizes[query_root] + sizes[reference_root]
        if query_root != reference_root and merged_size <= min(max_sizes[query], max_sizes[reference]):
            components.merge(query_root, reference_root)
            sizes[components[query_root]] = merged_size
        is_accepted[index] = components.connected(query_root, reference_root)
    return Matches(*(array[is_accepted] for array in matches))
