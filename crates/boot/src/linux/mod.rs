//! Direct kernel boot: a bzImage or a PVH ELF file, started without firmware.
//!
//! The kernel lies at the bottom of low RAM, the tables at its top, and the initrd just below them.
//! Both protocols start in 32-bit protected mode without paging, so one [`Entry`] serves both.

mod bzimage;
mod error;
mod image;
mod low_memory;
mod pvh;
mod source;

use std::fs::File;
use std::ops::Range;

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

pub use error::{Culprit, FileError, LoadError};
use image::{Image, Protocol};
use low_memory::BOOT_INFO;
use source::Source;

use crate::acpi::{self, Machine};
use crate::e820::{self, Region};
use crate::layout::{MAX_LOW_RAM, MIB, PAGE};
use crate::linker::Linker;
use crate::smbios;

/// The boot processor's first state: protected mode with flat 32-bit segments, paging and
/// interrupts off, and zero in the general registers not named here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub rip: u64,
    pub rbx: u64,
    pub rsi: u64,
    pub gdt_base: u64,
    pub gdt_limit: u16,
    pub code_selector: u16,
    /// For DS, ES, FS, GS and SS.
    pub data_selector: u16,
    /// Where [`Machine::generation_id`] lies, if the machine has one.
    pub generation_id_address: Option<u64>,
}

/// A kernel with its initrd and command line.
#[derive(Debug)]
pub struct Kernel {
    kernel: File,
    initrd: Option<File>,
    cmdline: String,
}

/// What both protocols tell a kernel.
struct Handover {
    initrd: Range<u64>,
    rsdp: u64,
    memory_map: Vec<Region>,
}

/// The files as they are now. They may have been rewritten since the last boot.
struct Inputs<'a> {
    kernel: Source<'a>,
    image: Image,
    initrd: Option<Source<'a>>,
}

impl Kernel {
    /// Checks everything that does not depend on the machine.
    pub fn new(kernel: File, initrd: Option<File>, cmdline: &str) -> Result<Self, LoadError> {
        let this = Self {
            kernel,
            initrd,
            cmdline: cmdline.into(),
        };
        this.inspect()?;
        Ok(this)
    }

    /// Writes all that a boot needs into `memory`, whatever an earlier boot left there.
    pub fn load<M: GuestMemoryBackend>(
        &self,
        memory: &M,
        machine: &Machine,
    ) -> Result<Entry, LoadError> {
        let inputs = self.inspect()?;
        let mut linker = Linker::default();
        let acpi = acpi::link(machine, &mut linker);
        smbios::link(machine, smbios::Booted::Directly, &mut linker);
        let tables_size = linker.high_size();
        let initrd = inputs.fit(machine.layout.low_ram_end(), tables_size)?;
        let tables_start = machine.layout.low_ram_end() - tables_size;
        let tables = linker.place(low_memory::ANCHORS, tables_start);

        low_memory::prepare(memory)?;
        for blob in &tables {
            memory.write_slice(&blob.bytes, GuestAddress(blob.address))?;
        }
        inputs.copy(memory, initrd.start)?;
        let cmdline = [self.cmdline.as_bytes(), &[0]].concat();
        memory.write_slice(&cmdline, GuestAddress(low_memory::CMDLINE))?;

        let handover = Handover {
            initrd,
            rsdp: acpi.rsdp.address(&tables),
            memory_map: e820::for_kernel(machine, tables_start),
        };
        let (info, rbx, rsi) = match inputs.image.protocol {
            Protocol::Linux(header) => (bzimage::zero_page(header, &handover), 0, BOOT_INFO),
            Protocol::Pvh => (pvh::start_info(&handover), BOOT_INFO, 0),
        };
        memory.write_slice(&info, GuestAddress(BOOT_INFO))?;
        Ok(Entry {
            rip: inputs.image.entry,
            rbx,
            rsi,
            gdt_base: low_memory::GDT,
            gdt_limit: low_memory::GDT_LIMIT,
            code_selector: low_memory::CODE_SELECTOR,
            data_selector: low_memory::DATA_SELECTOR,
            generation_id_address: acpi.generation_id.map(|id| id.address(&tables)),
        })
    }

    fn inspect(&self) -> Result<Inputs<'_>, LoadError> {
        let kernel = Source::new(&self.kernel, LoadError::Kernel)?;
        let image = Image::parse(&kernel)?;
        let initrd = self
            .initrd
            .as_ref()
            .map(|file| Source::new(file, LoadError::Initrd));
        let initrd = initrd.transpose()?;
        let length = self.cmdline.len();
        let limit = image.cmdline_limit.min(low_memory::CMDLINE_ROOM - 1);
        if length > limit {
            return Err(LoadError::CmdlineTooLong { length, limit });
        }
        if self.cmdline.contains('\0') {
            return Err(LoadError::CmdlineHasNul);
        }
        Ok(Inputs {
            kernel,
            image,
            initrd,
        })
    }
}

impl Inputs<'_> {
    /// Checks that everything fits in low RAM, and returns the initrd's place.
    fn fit(&self, low_ram_end: u64, tables_size: u64) -> Result<Range<u64>, LoadError> {
        // First against the most low RAM there can be, so as never to advise more memory in vain.
        let ceiling = MAX_LOW_RAM.saturating_sub(tables_size);
        if self.image.end > ceiling {
            return Err(LoadError::BadAddress(self.image.end - 1));
        }
        let kernel_end = self.image.end.next_multiple_of(PAGE);
        let initrd_limit = self.image.initrd_limit / PAGE * PAGE;
        let room = ceiling.min(initrd_limit).saturating_sub(kernel_end);
        let size = self.initrd.as_ref().map_or(0, |initrd| initrd.length);
        if size > room {
            return Err(LoadError::InitrdTooLarge {
                size_mib: size.div_ceil(MIB),
                room_mib: room / MIB,
            });
        }

        let pages = size.next_multiple_of(PAGE);
        let needed = kernel_end + pages + tables_size;
        if needed > low_ram_end {
            return Err(LoadError::TooLittleMemory {
                what: if size == 0 {
                    "the kernel"
                } else {
                    "the kernel and the initrd"
                },
                needed_mib: needed.div_ceil(MIB),
            });
        }
        if size == 0 {
            return Ok(0..0);
        }
        let start = initrd_limit.min(low_ram_end - tables_size) - pages;
        Ok(start..start + size)
    }

    fn copy<M: GuestMemoryBackend>(
        &self,
        memory: &M,
        initrd_address: u64,
    ) -> Result<(), LoadError> {
        for segment in &self.image.segments {
            let start = segment.address;
            if segment.file_size > 0 {
                self.kernel
                    .copy(segment.offset, segment.file_size, memory, start)?;
            }
            low_memory::zero(
                memory,
                start + segment.file_size..start + segment.memory_size,
            )?;
        }
        match &self.initrd {
            Some(initrd) => initrd.copy(0, initrd.length, memory, initrd_address),
            None => Ok(()),
        }
    }
}
