"""Make a CPU build of torch report one accelerator to autograd, as a CUDA build with a GPU does.

Put this directory on PYTHONPATH. After one backward pass, backward then fails in every forked
child. Nothing runs on the accelerator.
"""

import importlib.util
import sys


class TorchImportHook:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            module_spec = importlib.util.find_spec("torch")
        finally:
            sys.meta_path.insert(0, self)
        execute_module = module_spec.loader.exec_module

        def execute_and_register_device(module):
            execute_module(module)
            from torch.utils import backend_registration

            module._fake_device_guard = backend_registration._DummyDeviceGuard()
            module._C._acc.register_python_privateuseone_device_guard(module._fake_device_guard)

        module_spec.loader.exec_module = execute_and_register_device
        return module_spec


sys.meta_path.insert(0, TorchImportHook())
