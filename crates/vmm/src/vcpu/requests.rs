//! Requests to a vCPU that kvm-ioctls lacks on x86 (Linux, `Documentation/virt/kvm/api.rst` and
//! `devices/vcpu.rst`).

#![expect(unsafe_code, reason = "ioctls that kvm-ioctls does not wrap")]

use std::io;

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr, kvm_one_reg};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

ioctl_iow_nr!(KVM_GET_ONE_REG, KVMIO, 0xab, kvm_one_reg);
ioctl_iow_nr!(KVM_SET_ONE_REG, KVMIO, 0xac, kvm_one_reg);
ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);
ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xe2, kvm_device_attr);

/// x86, 64 bits, KVM's own kind, number 0.
const SHADOW_STACK_POINTER: u64 = 0x2030_0003_0000_0000;

/// It fails before Linux 5.16.
pub(super) fn tsc_offset(vcpu: &VcpuFd) -> io::Result<u64> {
    exchange(vcpu, KVM_GET_DEVICE_ATTR(), 0, tsc_attribute)
}

pub(super) fn set_tsc_offset(vcpu: &VcpuFd, offset: u64) -> io::Result<()> {
    exchange(vcpu, KVM_SET_DEVICE_ATTR(), offset, tsc_attribute).map(drop)
}

/// It fails unless the vCPU has shadow stacks.
pub(super) fn shadow_stack_pointer(vcpu: &VcpuFd) -> io::Result<u64> {
    exchange(vcpu, KVM_GET_ONE_REG(), 0, shadow_stack_register)
}

pub(super) fn set_shadow_stack_pointer(vcpu: &VcpuFd, pointer: u64) -> io::Result<()> {
    exchange(vcpu, KVM_SET_ONE_REG(), pointer, shadow_stack_register).map(drop)
}

fn tsc_attribute(addr: u64) -> kvm_device_attr {
    kvm_device_attr {
        flags: 0,
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr,
    }
}

fn shadow_stack_register(addr: u64) -> kvm_one_reg {
    let id = SHADOW_STACK_POINTER;
    kvm_one_reg { id, addr }
}

/// Makes a request whose `argument` points KVM at `value`, and returns what is there afterwards.
fn exchange<T>(
    vcpu: &VcpuFd,
    request: libc::c_ulong,
    mut value: u64,
    argument: fn(u64) -> T,
) -> io::Result<u64> {
    let argument = argument((&raw mut value).expose_provenance() as u64);
    // SAFETY: Each caller pairs a request with its structure, through which KVM reads or writes the
    // eight bytes of `value`.
    match unsafe { ioctl_with_ref(vcpu, request, &argument) } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}
