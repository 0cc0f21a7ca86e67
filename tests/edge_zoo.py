"""Small vision models, which between them have the operators that people deploy."""

import torch
from torch import nn
from torch.nn import functional as F


def block(inputs, outputs, activation=nn.ReLU):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), activation()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bottom = (
            block(3, 8),
            block(8, 16, nn.LeakyReLU),
            block(16, 16, nn.ReLU6),
        )
        self.up = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.third, self.fourth, self.head = block(32, 8), block(16, 8, nn.PReLU), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(F.max_pool2d(first, 2))
        y = self.third(torch.cat([self.up(self.bottom(F.avg_pool2d(second, 2))), second], 1))
        y = F.interpolate(y, scale_factor=2, mode="bilinear")
        return self.head(self.fourth(torch.cat([y, first], 1))).sigmoid()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = block(3, 16), block(16, 16), block(16, 16, nn.Identity)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        return self.head((x + self.second(self.first(x))).relu())


class Mobile(nn.Module):
    """With TensorFlow's padding, a gate, and a head that has no bias."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 8, 3, stride=2), block(8, 16, nn.Hardswish)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.narrow, self.head = nn.Conv2d(16, 8, 1), nn.Linear(8, 10, bias=False)

    def forward(self, x):
        rows, columns = (max((-(-size // 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        x = F.silu(self.stem(F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))))
        x = F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2)
        y = self.depthwise(self.wide(x)).relu()
        return self.head((x + self.narrow(y * self.gate(y))).mean((2, 3)))


class Mixed(nn.Module):
    """It takes a picture's bytes, and has norms that cannot be folded."""

    def __init__(self):
        super().__init__()
        self.stem, self.late_norm, self.groups = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.GroupNorm(2, 8),
        )
        self.single, self.head = nn.InstanceNorm2d(2), nn.Linear(40, 5)
        self.register_buffer("mean", torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1))

    def forward(self, x):
        x = self.late_norm(F.elu(self.stem(x.permute(0, 3, 1, 2).float() / 255 - self.mean)))
        left, right = self.groups(x).chunk(2, 1)
        x = self.single(F.pixel_shuffle(torch.stack([left, 1 - right.tanh()], 2).flatten(1, 2), 2))
        x = F.interpolate(F.adaptive_avg_pool2d(x, 2), scale_factor=2.0)
        return self.head(torch.cat([x.flatten(1), F.adaptive_max_pool2d(x, 2).flatten(1)], 1)).softmax(-1)


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Conv2d(3, 16, 4, stride=4), nn.Parameter(torch.randn(1, 1, 16))
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 5))

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.embed(x).flatten(2).mT], 1)
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.head(x[:, 0])


MODELS = {"residual": Residual, "unet": UNet, "mobile": Mobile, "mixed": Mixed, "patches": Patches}


def pictures(name, count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = F.interpolate(torch.rand(count, 3, 4, 4, generator=generator), size=16, mode="bilinear")
    return (x * 255).permute(0, 2, 3, 1).byte().contiguous() if name == "mixed" else x * 4 - 2


@torch.no_grad()
def build(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.uniform_(0, 1)
    model(pictures(name, 16, 9))
    return model.eval().requires_grad_(False)
