import jax.numpy as jnp
from table import Row

from jaxconf import monitor, online, outliers


def aci(scores, new_scores, alpha):
    whole = online.aci(scores, new_scores, alpha, step_size=0.05, delay=2)
    return whole.threshold, online.update(online.aci_init(scores, alpha, step_size=0.05), alpha)[0].level


def tracking(new_scores, new_where, alpha):
    state = online.quantile_tracking_init(alpha, step_size=0.1)
    state, _ = online.update(state, new_scores.max(), issued=alpha)
    whole = online.quantile_tracking(
        new_scores, alpha, step_size=lambda t: (t + 1) ** -0.6, delay=jnp.round(10 * alpha), where=new_where
    )
    return whole, online.run(state, new_scores, issued=new_scores / 2)


def pid(new_scores, new_pred, new_where, alpha):
    options = {"step_size": 0.1, "gain": 1.0, "saturation": 2.0}
    whole = online.pid(new_scores, alpha, forecast=new_pred, delay=1, **options)
    first = online.pid_init(alpha, **options)
    state, info = online.run(first, new_scores, issued=first, where=new_where)
    return whole, info, online.update(state, alpha, where=new_where.any())[0]


def dtaci(scores, new_scores, new_where, alpha):
    whole = online.dtaci(scores, new_scores, alpha, delay=2, where=new_where)
    return whole, online.dtaci_init(scores, alpha)


def rolling_window(scores, new_scores, alpha):
    whole = online.rolling_window(scores, new_scores, alpha, window=45)
    return whole.threshold, online.rolling_window_init(scores, alpha, window=45).threshold


def decay_and_scale_free(scores, new_scores, new_where, alpha):
    return [
        online.rolling_window(scores, new_scores, alpha, decay=0.97, delay=1, where=new_where),
        online.scale_free(new_scores, alpha, scale=1.0, delay=1, where=new_where),
        online.scale_free_init(alpha, scale=1.0),
    ]


def coverage(new_scores, new_where, alpha):
    state = monitor.coverage_init(200, alpha, delta=0.1)
    return monitor.coverage_update(state, new_scores < 0.5, where=new_where)


def pvalues(key, scores, new_scores, new_where):
    state = monitor.online_pvalues_init(key, 60, cal=scores)
    whole = monitor.online_pvalues(key, new_scores, cal=scores, where=new_where)
    return whole, online.run(state, new_scores, where=new_where)[1]


def martingales(new_scores, new_where, alpha):
    return [
        monitor.simple_jumper(new_scores, jump=alpha, where=new_where),
        monitor.power_mixture(new_scores),
        online.update(monitor.simple_jumper_init(delta=alpha), alpha)[1],
        monitor.power_mixture_init(delta=alpha).delta,
        monitor.cusum(new_scores, where=new_where),
        monitor.cusum_init(run_length=1 / alpha).run_length,
    ]


def discoveries(scores, where, new_scores, new_where, alpha):
    e = outliers.threshold_evalues(scores, 2 * new_scores, alpha, where=where)
    return [
        outliers.benjamini_hochberg(new_scores**3, alpha, where=new_where),
        outliers.storey(new_scores**3, alpha, num_calibration=40, where=new_where),
        outliers.e_benjamini_hochberg(e, alpha),
        e,
    ]


ROWS = [
    Row("online.aci, online.aci_init", aci, grad="scores"),
    Row("online.quantile_tracking, online.quantile_tracking_init", tracking),
    Row("online.pid, online.pid_init, online.update, online.run", pid, grad="new_pred"),
    Row("online.dtaci, online.dtaci_init", dtaci),
    Row("online.rolling_window, online.rolling_window_init", rolling_window),
    Row(
        "online.scale_free, online.scale_free_init, online.rolling_window: decay",
        decay_and_scale_free,
        grad="scores",
    ),
    Row("monitor.coverage_init, monitor.coverage_update", coverage),
    Row("monitor.online_pvalues, monitor.online_pvalues_init", pvalues),
    Row(
        "monitor.simple_jumper, monitor.simple_jumper_init, monitor.power_mixture, "
        "monitor.power_mixture_init, monitor.cusum, monitor.cusum_init",
        martingales,
        grad="new_scores",
    ),
    Row(
        "outliers.benjamini_hochberg, outliers.storey, outliers.e_benjamini_hochberg, "
        "outliers.threshold_evalues",
        discoveries,
    ),
    Row(
        "outliers.evalues, outliers.select",
        lambda scores, pred, y, where, new_scores, new_pred, alpha: [
            outliers.evalues(scores, new_scores, where=where),
            outliers.select(pred, y, new_pred, alpha, cutoff=0.0, where=where),
        ],
        grad="scores",
    ),
]
