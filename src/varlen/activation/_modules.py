"""The modules. Each that torch.nn also has is its subclass, with the same arguments and state."""

from torch import Tensor, nn

from varlen.activation import _formulas, _functional


class ReLU(nn.ReLU):
    """`torch.nn.ReLU` on varlen's `relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.relu(input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on varlen's `leaky_relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(nn.PReLU):
    """`torch.nn.PReLU` on varlen's `prelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.prelu(input, self.weight)


class ELU(nn.ELU):
    """`torch.nn.ELU` on varlen's `elu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.elu(input, self.alpha, self.inplace)


class SELU(nn.SELU):
    """`torch.nn.SELU` on varlen's `selu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.selu(input, self.inplace)


class GELU(nn.GELU):
    """`torch.nn.GELU` on varlen's `gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.gelu(input, self.approximate)


class SiLU(nn.SiLU):
    """`torch.nn.SiLU` on varlen's `silu`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.silu(input, self.inplace)


class Mish(nn.Mish):
    """`torch.nn.Mish` on varlen's `mish`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.mish(input, self.inplace)


class Softplus(nn.Softplus):
    """`torch.nn.Softplus` on varlen's `softplus`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.softplus(input, self.beta, self.threshold)


class Sigmoid(nn.Sigmoid):
    """`torch.nn.Sigmoid` on varlen's `sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.sigmoid(input)


class Tanh(nn.Tanh):
    """`torch.nn.Tanh` on varlen's `tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.tanh(input)


class Hardswish(nn.Hardswish):
    """`torch.nn.Hardswish` on varlen's `hardswish`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.hardswish(input, self.inplace)


class Hardsigmoid(nn.Hardsigmoid):
    """`torch.nn.Hardsigmoid` on varlen's `hardsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.hardsigmoid(input, self.inplace)


class Hardtanh(nn.Hardtanh):
    """`torch.nn.Hardtanh` on varlen's `hardtanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return _functional.hardtanh(input, self.min_val, self.max_val, self.inplace)


class SwiGLU(nn.Module):
    """`swiglu` as a module: `SwiGLU()(gate, up)`."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return _functional.swiglu(gate, up)


class SiluAndMul(nn.Module):
    """`silu_and_mul` as a module, `[..., 2N]` → `[..., N]`: `SiluAndMul()(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return _functional.silu_and_mul(x)


class _GatedGelu(nn.Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        _formulas.gelu(approximate)
        self.approximate = approximate

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class GeGLU(_GatedGelu):
    """`geglu` as a module: `GeGLU(approximate="tanh")(gate, up)`."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return _functional.geglu(gate, up, self.approximate)


class GeluAndMul(_GatedGelu):
    """`gelu_and_mul` as a module, `[..., 2N]` → `[..., N]`: `GeluAndMul()(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return _functional.gelu_and_mul(x, self.approximate)
