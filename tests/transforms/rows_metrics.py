from table import Row

from jaxconf import metrics


def intervals(new_pred, new_y, new_x, new_where, alpha):
    ends = new_pred - 1, new_pred + 1
    return [
        metrics.covered(ends, new_y),
        metrics.size(ends, where=new_where),
        metrics.coverage(ends, new_y, where=new_where),
        metrics.coverage((2 * new_x - 1, 2 * new_x + 1), new_x, where=new_where),
        metrics.interval_width(ends),
        metrics.interval_score(ends, new_y, alpha),
    ]


def evaluated(new_sets, new_labels, new_probs, new_x, new_weights, new_where):
    return [
        metrics.evaluate(new_sets, new_labels, groups=new_labels, num_groups=4, weights=new_weights),
        metrics.evaluate((2 * new_x - 1, 3 * new_x + 1), new_x, groups=new_sets),
        metrics.miss_rate(new_sets, new_probs > 0.3, where=new_where),
        metrics.discoveries(new_where, new_labels > 0),
    ]


ROWS = [
    Row("metrics.evaluate, metrics.miss_rate, metrics.discoveries", evaluated, grad="new_x"),
    Row(
        "metrics.coverage, metrics.set_size, metrics.empty_rate, metrics.singleton_rate",
        lambda new_sets, new_labels, new_where: [
            metrics.coverage(new_sets, new_labels, where=new_where),
            metrics.set_size(new_sets),
            metrics.empty_rate(new_sets),
            metrics.singleton_rate(new_sets, where=new_where),
        ],
    ),
    Row(
        "metrics.group_coverage, metrics.class_coverage, metrics.size_stratified_coverage, "
        "metrics.class_coverage_gap",
        lambda new_sets, new_labels, new_where, alpha: [
            metrics.group_coverage(new_sets, new_labels, new_labels // 2, num_groups=3, where=new_where),
            metrics.class_coverage(new_sets, new_labels),
            metrics.size_stratified_coverage(new_sets, new_labels),
            metrics.class_coverage_gap(new_sets, new_labels, alpha),
        ],
    ),
    Row(
        "metrics.covered, metrics.size, metrics.interval_width, metrics.interval_score",
        intervals,
        grad="new_y",
    ),
]
