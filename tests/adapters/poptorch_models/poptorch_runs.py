"""Small PopTorch runs. The SDK is imported late, since each test chooses it or its double."""

import torch


class Net(torch.nn.Module):
    def __init__(self, dropout=0.0, norm=False, width=10):
        super().__init__()
        self.fc1 = torch.nn.Linear(10, width)
        self.norm = torch.nn.BatchNorm1d(width) if norm else torch.nn.Identity()
        self.dropout = torch.nn.Dropout(dropout)
        self.fc2 = torch.nn.Linear(width, 10)

    def forward(self, x):
        output = self.fc2(self.dropout(self.norm(self.fc1(x)).relu()))
        return output, torch.nn.functional.mse_loss(output, x)


def batch(number, rows=10):
    return torch.randn(rows, 10, generator=torch.Generator().manual_seed(number))


def make_options():
    import poptorch

    return poptorch.Options().useIpuModel(not poptorch.ipuHardwareIsAvailable())


class Run:
    """`optimizer(poptorch.optim, parameters)` makes another one than Adam."""

    def __init__(self, seed=0, *, options=None, optimizer=None, net=Net, **layers):
        import poptorch

        torch.manual_seed(seed)
        self.model = net(**layers)
        make = optimizer or (lambda optim, parameters: optim.Adam(parameters, lr=0.01))
        self.optimizer = make(poptorch.optim, self.model.parameters())
        options = (options or make_options()).randomSeed(seed)
        self.executor = poptorch.trainingModel(self.model, options, self.optimizer)
        self.state = {"model": self.executor, "optimizer": self.optimizer}

    def train(self, *batches):
        for number in batches:
            self.executor(batch(number))
        return self

    def weights(self):
        return weights_of(self.executor)


def weights_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}
