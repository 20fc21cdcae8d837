"""What a plan does for a load, in words."""

from tokenmill.balance.placement import imbalance
from tokenmill.balance.records import LoadRecord
from tokenmill.tools.balance.plan import Plan
from tokenmill.tools.rows import format_rows


def format_report(plan: Plan, record: LoadRecord) -> str:
    before, after = map(imbalance, plan.before_and_after(record))
    policy = f"hierarchical over {plan.nodes} nodes" if plan.nodes > 1 else "global"
    worst = [f"{each.max():.3f} (layer {plan.layers[each.argmax()]})" for each in (before, after)]
    rows = {
        "Load": f"{len(plan.layers)} layers of {record.experts} experts, "
        f"{record.stacked().mean():,.0f} tokens for each on average",
        "Plan": f"{plan.slots} slots ({plan.slots - record.experts} spare) "
        f"on {plan.ranks} ranks, {policy}",
        "Mean imbalance": f"{before.mean():.3f} -> {after.mean():.3f}",
        "Worst imbalance": " -> ".join(worst),
    }
    return format_rows(rows)
