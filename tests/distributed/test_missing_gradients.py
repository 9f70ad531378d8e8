import torch

from tests.distributed.launching import read
from tests.training import batches, mlp
from tracetui.trace.records import Kind


def test_steps_without_gradients_are_warned_of_once(recorded, capfd):
    def script(run, keep):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, _ in batches(3):
            model(inputs).sum().backward()
            for parameter in model.parameters():
                setattr(parameter, keep, parameter.grad)
                parameter.grad = None
            optimizer.step()

    recorded(lambda run: script(run, "elsewhere"))
    assert capfd.readouterr().err.count("held no gradients") == 1
    path = recorded(lambda run: script(run, "main_grad"))
    assert "held no gradients" not in capfd.readouterr().err
    assert len(read(path, 0, 1, Kind.GRADIENT)) == 4
