//! The devices that KVM emulates itself: the two PICs, the I/O APIC and the PIT with port 0x61.

use std::io;
use std::sync::Arc;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_PIT_FLAGS_HPET_LEGACY,
    KVM_PIT_SPEAKER_DUMMY, kvm_irqchip, kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

/// Remembers their power-on state, as KVM has no request that resets them.
pub(crate) struct Controllers {
    vm: Arc<VmFd>,
    power_on: SavedControllers,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedControllers {
    chips: [kvm_irqchip; 3],
    pit: kvm_pit_state2,
}

impl Controllers {
    pub fn create(vm: &Arc<VmFd>) -> io::Result<Self> {
        vm.create_irq_chip()?;
        vm.create_pit2(kvm_pit_config {
            flags: KVM_PIT_SPEAKER_DUMMY,
            ..Default::default()
        })?;
        Ok(Self {
            vm: vm.clone(),
            power_on: SavedControllers::of(vm)?,
        })
    }

    /// Has the PIT drop the ticks that a guest misses. KVM takes over 10 ms for this, and holds the
    /// guest's accesses to the PIT meanwhile.
    pub fn stop_reinjecting(&self) -> io::Result<()> {
        stent_host::disable_pit_reinjection(&self.vm)
    }

    /// A switch that silences the PIT while the HPET has its interrupt.
    pub fn pit_silencer(&self) -> impl Fn(bool) + Send + Sync + use<> {
        let vm = self.vm.clone();
        move |silent| {
            _ = vm.get_pit2().and_then(|mut pit| {
                pit.flags &= !KVM_PIT_FLAGS_HPET_LEGACY;
                pit.flags |= if silent { KVM_PIT_FLAGS_HPET_LEGACY } else { 0 };
                vm.set_pit2(&pit)
            });
        }
    }

    pub fn reset(&self) -> io::Result<()> {
        self.restore(&self.power_on)
    }

    pub fn save(&self) -> io::Result<SavedControllers> {
        SavedControllers::of(&self.vm)
    }

    /// The vCPUs come first, as the I/O APIC delivers what is pending.
    pub fn restore(&self, saved: &SavedControllers) -> io::Result<()> {
        self.vm.set_pit2(&saved.pit)?;
        for chip in &saved.chips {
            self.vm.set_irqchip(chip)?;
        }
        Ok(())
    }
}

impl SavedControllers {
    fn of(vm: &VmFd) -> io::Result<Self> {
        let ids = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        let mut chips = ids.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        for chip in &mut chips {
            vm.get_irqchip(chip)?;
        }
        Ok(Self {
            chips,
            pit: vm.get_pit2()?,
        })
    }
}
