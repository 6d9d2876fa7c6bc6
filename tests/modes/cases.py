"""Every declared operator's examples, and what each must give."""

import pytest
import torch

from apex._core.family import installed_families, resolve
from apex._core.samples import Sample

PATHS = ["tests.core.swish.op:swish"]
PATHS += [path for family in installed_families() for path in family.operators]
OPERATORS = {operator.name: operator for operator in map(resolve, PATHS)}
# Their kernels take no fp32, and do their own matrix products. They are tested in fp16.
ON_MATRIX_UNITS = ("gated_delta_rule",)

every_operator = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ON_MATRIX_UNITS))
        for name in OPERATORS
    ],
)


class Case:
    """One example, as a function of its differentiable inputs, which are its `values`."""

    def __init__(self, operator, index, device, dtype=torch.float32):
        self.operator, self.index = operator, index
        self.sample = Sample(device, dtype)
        self.options, *self.inputs = list(operator.examples(self.sample))[index]
        self.places = [
            place
            for place, tensor in enumerate(self.inputs)
            if tensor is not None and not operator.is_constant(place)
        ]
        self.varies = [place in self.places for place in range(len(self.inputs))]
        self.values = [self.inputs[place] for place in self.places]

    def filled(self, values):
        values = list(values)
        return [values.pop(0) if varies else x for x, varies in zip(self.inputs, self.varies)]

    def _passed_on(self, found):
        results = (found,) if len(self.operator.results) == 1 else found
        return tuple([y for y in self.operator.differentiable(results) if y is not None])

    def call(self, *values):
        """The differentiable results."""
        return self._passed_on(self.operator(self.options, *self.filled(values)))

    def reference(self, *values):
        inputs = self.filled(values)
        options = self.operator.checked(self.options, inputs)
        return self._passed_on(self.operator.reference(options, *inputs))

    def leaves(self):
        return [value.detach().clone().requires_grad_() for value in self.values]

    def exact(self):
        """The same example in fp64 on the CPU."""
        return Case(self.operator, self.index, torch.device("cpu"), torch.float64)

    def expected(self):
        """What `step` must give."""
        exact = self.exact()
        return step(exact.reference, exact.leaves())

    def warm_up(self):
        """Fill the launch cache, which no later mode may be served from by mistake."""
        for _ in range(2):
            step(self.call, self.leaves())
        self.call(*self.values)
        with torch.no_grad():
            self.call(*self.values), self.call(*self.leaves())

    def compare(self, procedure, plain=None):
        """`procedure(function, leaves)` gives what `plain` gives for the fp64 reference."""
        exact = self.exact()
        expected = (plain or procedure)(exact.reference, exact.leaves())
        assert_close(procedure(self.call, self.leaves()), expected)


def cases(name, device, dtype=torch.float32):
    operator = OPERATORS[name]
    dtype = torch.float16 if name in ON_MATRIX_UNITS and dtype is torch.float32 else dtype
    count = len(list(operator.examples(Sample(device, dtype))))
    assert count, f"{name} has no example"
    return [Case(operator, index, device, dtype) for index in range(count)]


def like(tensors, *leading):
    """Random tensors like these, whose values depend on the shapes alone."""
    sample = Sample(torch.device("cpu"), torch.float64)
    return [sample(*leading, *t.shape).to(t.device, t.dtype) for t in tensors]


def step(function, leaves, change=lambda grad: grad):
    """The results, and the gradients of the leaves that require one."""
    results, wanted = function(*leaves), [leaf for leaf in leaves if leaf.requires_grad]
    ys, dys = zip(*[(y, change(dy)) for y, dy in zip(results, like(results)) if y.requires_grad])
    return [*results, *torch.autograd.grad(ys, wanted, dys)]


def assert_close(found, expected, share=2e-4):
    assert len(found) == len(expected) > 0
    share = max(share, 3e-3) if found[0].dtype is torch.float16 else share
    for actual, exact in zip(found, expected):
        error = share * exact.abs().max().item() + 1e-6
        torch.testing.assert_close(actual.to(exact), exact, rtol=0, atol=error)
