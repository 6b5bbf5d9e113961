"""Runs a step from a linker that makes the whole graph into one C function."""

from collections.abc import Collection, Sequence

from optrules.cpu.program import Program
from optrules.plan.dataflow import Dataflow

SUPPORT_CODE = """
struct optrules_input { PyArrayObject* array; int ndim; int written; int in_place; };

// Replaces each array by a new reference to a C-ordered one, and runs the step on those.
static int optrules_step(PyObject* addresses, optrules_input* inputs, int count, npy_int64* words)
{
    npy_int64* lengths = words + count;
    int ready = 0;
    for (; ready < count; ++ready) {
        optrules_input* input = inputs + ready;
        PyArrayObject* array = input->array;
        if (PyArray_NDIM(array) != input->ndim) {
            PyErr_Format(PyExc_ValueError, "Input %d of the optimizer step has %d axes, not %d.",
                         ready, PyArray_NDIM(array), input->ndim);
            break;
        }
        if (input->written ? input->in_place && PyArray_ISCARRAY(array)
                           : PyArray_ISCARRAY_RO(array))
            Py_INCREF(array);
        else if (!(array = (PyArrayObject*)PyArray_NewCopy(array, NPY_CORDER)))
            break;
        input->array = array;
        words[ready] = (npy_int64)PyArray_DATA(array);
        for (int axis = 0; axis < input->ndim; ++axis)
            *lengths++ = PyArray_DIM(array, axis);
    }
    typedef npy_int64 (*Run)(void*, npy_int64*);
    Run run = (Run)PyLong_AsVoidPtr(PyTuple_GET_ITEM(addresses, 0));
    int failed = ready < count || run(PyLong_AsVoidPtr(PyTuple_GET_ITEM(addresses, 1)), words);
    for (int i = 0; i < ready; ++i)
        if (failed || !inputs[i].written)
            Py_DECREF(inputs[i].array);
    return failed;
}
"""


def addresses(program: Program) -> tuple[int, int, Program]:
    """The Op's run-time parameter. Addresses stay out of the source, which is cached on disk."""
    return program.run, program.address, program


def step_code(
    flow: Dataflow,
    in_place: Collection[int],
    inputs: Sequence[str],
    outputs: Sequence[str],
    parameter: str,
    fail: str,
) -> str:
    rows = ",\n".join(
        f"{{{name}, {len(buffer.shape)}, {i in flow.written:d}, {i in in_place:d}}}"
        for i, (name, buffer) in enumerate(zip(inputs, flow.buffers, strict=True))
    )
    results = "\n".join(
        f"Py_XDECREF({name}); {name} = inputs[{i}].array;"
        for name, i in zip(outputs, flow.written, strict=True)
    )
    return f"""{{
        optrules_input inputs[] = {{{rows}}};
        npy_int64 words[{sum(1 + len(buffer.shape) for buffer in flow.buffers)}];
        if (optrules_step({parameter}, inputs, {len(inputs)}, words)) {fail}
        {results}
    }}"""
