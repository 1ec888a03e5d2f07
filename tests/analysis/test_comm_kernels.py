import pytest

from torchx_prof.analysis.names import COMM_KERNEL, operation_of

KERNELS = {
    "allreduce": [
        "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "ncclAllReduceRingLLKernel_sum_f32(ncclColl)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>(vllm::RankData*, vllm::RankSignals)",
        "_ZN4vllm26cross_device_reduce_2stageI6__halfLi8EEEvPNS_8RankDataE",
        "cross_device_reduce_2stage",
        "void quickreduce::allreduce_prototype_twoshot<AllReduceTwoshot<__half, CodecQ4<__half, 4>, true>>()",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
        "void <unnamed>::two_shot_all_reduce_kernel_inplace<float, (int)16, (int)8>(T1 **)",
        "_ZN54_GLOBAL__N__5c1f_25_CUDASymmetricMemoryOps_cu_0b7e11d226one_shot_all_reduce_kernelIfLi16EEEv",
        "void c10d::intra_node_comm::oneShotAllReduceKernel<8u>(c10::BFloat16*, unsigned long)",
        "_ZN4c10d15intra_node_commL22twoShotAllReduceKernelILj8EEEvPN3c108BFloat16E",
        "void userbuffers_fp16_sum_inplace_gpu_rw<8>(int, int, int)",
    ],
    "allgather": [
        "void userbuffers_fp16_sum_inplace_gpu_rw_ag<2>(int, int)",
        "ncclKernel_AllGather_RING_LL()",
    ],
    "reducescatter": [
        "_Z46userbuffers_fp16_sum_inplace_gpu_rr_rs_oop_fp8ILi8E13__nv_fp8_e4m3Eviiii",
        "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL",
    ],
    "alltoall": [
        "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*, float*)",
        "void deep_ep::internode_ll::combine<false, 7168, 9>(void*)",
        "void deep_ep::intranode::notify_dispatch<(int)4>(const int *, int *)",
        "void primus_turbo::deep_ep::intranode::cached_notify_combine<8>(void**, int*)",
        "_ZN7deep_ep9internode8dispatchILb0ELi4ELb0EEEvP4int4",
        "void alltoall_on_stream_kernel<float>(int, float*)",
    ],
    "barrier": [
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
        "void deep_ep::intranode::barrier<8>(int**, int)",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
    ],
    "sendrecv": [
        "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)",
        "_Z42ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_tP11ncclDevComm",
        "kuserbuffers_pushrecv(int, int, int*)",
        "nvshmemi_proxy_rma_entrypoint_blocking(void*, void*)",
        "nvshmemi_signal_wait_until_on_stream_kernel(unsigned long volatile*, int)",
    ],
    "broadcast": ["ncclKernel_Broadcast_RING_LL_Sum_int8_t(ncclDevComm*)"],
    "reduce": ["ncclDevKernel_Reduce_Sum_f32_RING_LL"],
    "ncclDevKernel_Generic": ["ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)"],
}


@pytest.mark.parametrize(
    ("operation", "name"), [(operation, name) for operation, names in KERNELS.items() for name in names]
)
def test_a_communication_kernel_tells_its_operation(operation, name):
    assert COMM_KERNEL.search(name)
    assert operation_of(name) == operation


@pytest.mark.parametrize(
    "name",
    [
        "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(at::native::ReduceOp<float>)",
        "void cublasLt::splitKreduce_kernel<32, 16, int, float>(cublasSplitKParams<float>)",
        "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*, int*)",
        "void deep_ep::internode::get_dispatch_layout<256, 32, 8>(long const*, int*)",
        "_ZN7deep_ep6layout19get_dispatch_layoutILi256ELi4ELi8EEEvPKl",
        "void deep_ep::elastic::combine_reduce_epilogue_impl<true>(void*)",
        "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Flash_fwd_params)",
        "void vllm::moe::moe_sum_kernel<c10::BFloat16, 4>(c10::BFloat16*)",
        "void my_moe::dispatch<float>(float*)",
        "combine",
        "moe_dispatch_kernel",
        "barrier_kernel",
        "triton_poi_fused_all_reduce_add_0",
        "void reduce_fp8_in_bf16_out_cuda<__nv_fp8_e4m3>(void*)",
        "void gemm<vllm::cross_device_reduce_1stage>()",
        "_Z7my_gemmI10ncclKernelEvv",
        "_ZN2at6native6kernelIN4vllm26cross_device_reduce_1stageEEEvv",
    ],
)
def test_compute_kernels_with_like_names_are_not_communication(name):
    assert not COMM_KERNEL.search(name)
