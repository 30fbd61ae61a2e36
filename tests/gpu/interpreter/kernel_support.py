"""Gives vLLM's GPU code what it expects of CUDA and of Triton's compiler.

Import this before any of vLLM's layers or workers, which keep references to what it replaces.
"""

import ast
import inspect
from pkgutil import resolve_name

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams, events and pinned memory.
from triton import language
from triton.language import core  # noqa: F401  `_patch_lang` patches the modules that it finds here.
from triton.language.extra import libdevice
from triton.runtime import interpreter


def remove_assertions(target, about):
    """Take the assertions that mention `about` out of the function named `module:function`."""
    function = inspect.unwrap(resolve_name(target))
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.parse("\n" * (first_line - 1) + "".join(lines))
    assertions = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    unwanted = [node for node in assertions if about in ast.unparse(node.test)]
    assert unwanted, f"{target} no longer has an assertion about {about}."
    for node in unwanted:
        node.test = ast.copy_location(ast.Constant(True), node)
    module = compile(tree, function.__code__.co_filename, "exec")
    [function.__code__] = (each for each in module.co_consts if inspect.iscode(each))


class _KernelTransformer(interpreter.ASTTransformer):
    def visit_For(self, loop):
        """Make a loop's variable a tensor, as it is in a compiled kernel unless the loop is unrolled."""
        if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
            [assignment] = ast.parse(f"{loop.target.id} = {loop.target.id}").body  # That converts it.
            loop.body.insert(0, assignment)
        return self.generic_visit(loop)


class _GridExecutor(interpreter.GridExecutor):
    def __init__(self, kernel, names, grid, *others):
        """A grid function may write into its argument, which here would be the kernel's own arguments."""
        on_a_copy = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        super().__init__(kernel, names, on_a_copy, *others)


def _interpret_for_good():
    """Switch `triton.language` to the interpreter once, instead of around every call of a kernel.

    That is much faster, and aliases such as `exp = tl.exp` then get the interpreter's functions too.
    """
    interpreter._patch_lang(_interpret_for_good)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()


_interpret_for_good()
interpreter.FunctionRewriter.ast_transformer = _KernelTransformer()
interpreter.GridExecutor = _GridExecutor
# A compiled kernel has no such checks either, and they take a fifth of the time.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
libdevice.log1p = lambda x: language.log(1.0 + x)  # The interpreter has no libdevice.
torch.cuda.get_device_capability = lambda _=None: (9, 0)
torch.compiler.set_stance("force_eager")
