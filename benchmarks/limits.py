"""Plans under 50 limits beside HiGHS's linear programme, and at scale."""

import resource
import time
from dataclasses import dataclass

import numpy as np
from common import show
from scipy import sparse
from scipy.optimize import linprog

import truelift as tl
from truelift.arrays import Array


@dataclass
class Problem:
    """A head count, money, a least reach, stock, a budget for each group and guardrails, with exclusions."""

    profit: Array
    spend: Array
    harm: dict[str, Array]
    group: Array
    allowed: Array
    user: Array
    budget: tl.Budget

    @classmethod
    def drawn(
        cls,
        seed: int,
        rows: int,
        offers: int = 4,
        groups: int = 41,
        kinds: int = 0,
        per_user: int | None = None,
    ) -> "Problem":
        """With `kinds`, there are only so many different rows, as where the features are few."""
        rng = np.random.default_rng(seed)
        shape, kind = (kinds or rows, offers), rng.integers(0, kinds, rows) if kinds else slice(None)
        spend = rng.gamma(2, 0.25, shape)
        profit = rng.normal(rng.uniform(-0.8, 0), 0.5, shape) + spend
        harm = {name: rng.normal(0.01, 0.01, shape)[kind] for name in ("unsubscribed", "returned")}
        group = rng.choice(groups, rows, p=(sizes := rng.uniform(0.2, 1, groups)) / sizes.sum())
        sends = int(rng.uniform(0.2, 0.5) * rows)
        budget = tl.Budget(
            count=sends,
            min_sends=int(rng.choice([0.3, 0.7, 0.8]) * sends),
            spend=rng.uniform(0.4, 0.7) * sends,
            spend_by="group",
            group_spend={
                str(g): rng.uniform(0.3, 0.9) * sends * sizes[g] / sizes.sum() for g in range(groups)
            },
            cap={str(1 + a): int(rng.uniform(0.9, 1.4) * sends / offers) for a in range(offers)},
            guardrail_limits={name: rng.uniform(0.005, 0.011) * sends for name in harm},
            per_user=per_user,
        )
        return cls(
            profit[kind],
            spend[kind],
            harm,
            group,
            rng.random((rows, offers)) < 0.9,
            rng.integers(0, rows // 3, rows),
            budget,
        )

    def allocate(self) -> Array:
        given = {name: getattr(self, name) for name in ("spend", "group", "allowed", "harm", "user")}
        return tl.allocate(self.profit, self.budget, **given)

    def constraints(self) -> tuple[sparse.csr_array, Array]:
        """Each limit's row over all the sends, and its bound."""
        (rows, offers), budget, ones = self.profit.shape, self.budget, np.ones(self.profit.size)

        def within(parts: Array, amounts: Array) -> sparse.csr_array:
            return sparse.csr_array((amounts, (parts, np.arange(len(amounts)))))

        shared = [ones, -ones, self.spend.ravel(), *(harm.ravel() for harm in self.harm.values())]
        uses = [sparse.csr_array(shared), within(self.group.repeat(offers), self.spend.ravel())]
        uses += [within(np.tile(np.arange(offers), rows), ones), within(np.arange(rows).repeat(offers), ones)]
        bounds = [budget.count, -budget.min_sends, budget.spend, *budget.guardrail_limits.values()]
        bounds += [*budget.group_spend.values(), *budget.cap.values(), *np.ones(rows)]
        if budget.per_user:
            uses.append(within(self.user.repeat(offers), ones))
            bounds += [budget.per_user] * uses[-1].shape[0]
        return sparse.vstack(uses), np.array(bounds)

    def optimum(self, seconds: float = 600) -> float | None:
        """None where no plan keeps the limits, or HiGHS does not finish."""
        upper = np.column_stack([0 * self.profit.ravel(), self.allowed.ravel()])
        best = linprog(
            -self.profit.ravel(), *self.constraints(), bounds=upper, options={"time_limit": seconds}
        )
        return -best.fun if best.success else None

    def earned(self, offer: Array) -> float:
        """It fails if any limit is broken."""
        taken, (uses, bounds) = (
            (offer[:, None] == 1 + np.arange(self.profit.shape[1])).ravel(),
            self.constraints(),
        )
        assert (uses @ taken <= bounds + 1e-9 * abs(bounds)).all() and self.allowed.ravel()[taken].all()
        return float(self.profit.ravel() @ taken)


def main() -> None:
    Problem.drawn(0, 3_000).allocate()  # Compiles, and imports.
    rows = []
    for seed, size in enumerate((10_000_000, 20_000, 50_000, 100_000, 200_000, 400_000), 101):
        problem, start = Problem.drawn(seed, size), time.perf_counter()
        offer, seconds = problem.allocate(), time.perf_counter() - start
        rows.append({"rows": size, "seconds": seconds, "HiGHS": None, "short of its optimum, %": None})
        if size > 1_000_000:
            print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB, with the input")
        else:
            earned, start = problem.earned(offer), time.perf_counter()
            best = problem.optimum()
            rows[-1] |= {
                "HiGHS": time.perf_counter() - start,
                "short of its optimum, %": best and 100 * (1 - earned / best),
            }
        show(rows[-1:])


if __name__ == "__main__":
    main()
