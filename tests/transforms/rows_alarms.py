from table import Row

from jaxconf import monitor, online


def risk(new_scores, new_where, alpha):
    return online.update(monitor.risk_init(alpha, delta=0.1), new_scores, where=new_where)


ROWS = [Row("monitor.risk_init", risk)]
