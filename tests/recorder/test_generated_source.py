"""What the source that Inductor generates says of a kernel's reads and writes."""

from recorder.probes.compiled.generated_module import BufferContent, GeneratedModule
from recorder.probes.compiled.kernel_source import cpp_access


def test_a_cpp_kernel_reads_only_what_it_loads_before_it_stores():
    access = cpp_access("""
    extern "C"  void  kernel(float* in_out_ptr0, float* in_out_ptr1, const float* in_ptr0,
                             float* out_ptr0, const int64_t ks0)
    {
        auto out_ptr1 = in_out_ptr0;
        auto tmp0 = at::vec::Vectorized<float>::loadu(in_out_ptr1 + x0);
        out_ptr1[x0] = in_ptr0[x0];
        auto tmp1 = in_out_ptr0[x0];
        tmp0.store(in_out_ptr1 + x0);
        tmp0.store(out_ptr0 + x0);
    }""")
    assert list(filter(access.reads, access.names)) == ["in_out_ptr1", "in_ptr0", "ks0"]
    assert list(filter(access.writes, access.names)) == ["in_out_ptr0", "in_out_ptr1", "out_ptr0"]


def test_buffers_are_followed_through_reuse_and_aliases():
    source = """\
def call(args):
    arg0, arg1 = args
    whole = empty_strided_cuda((8,), (1,), torch.float32)
    part = reinterpret_tensor(whole, (4,), (1,), 0)  # alias
    first.run(arg1, part)
    second.run(whole)
    again = whole; del whole  # reuse
    third.run(again)
    unused = empty_strided_cuda((8,), (1,), torch.float32)
    both = torch.ops.aten._ctc_loss.default(arg0)
    loss = both[0]
    alphas = both[1]
    return (again, unused, arg0, loss, alphas)
"""
    program = GeneratedModule(source, [(3, '  File "model.py", line 7, in forward')])
    assert [site.arguments for site in program.call_lines.values()] == [
        (BufferContent.INPUT, BufferContent.UNINITIALISED),
        (BufferContent.VALUE,),
        (BufferContent.REUSED,),
        (BufferContent.INPUT,),
    ]
    assert (program.call_lines[5].inputs, program.call_lines[5].source) == ((1,), "model.py:7")
    assert program.returned == [
        BufferContent.VALUE,
        BufferContent.UNINITIALISED,
        BufferContent.INPUT,
        BufferContent.VALUE,
        BufferContent.SCRATCH,
    ]
