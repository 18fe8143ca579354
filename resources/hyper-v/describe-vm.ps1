<#
.SYNOPSIS
Describes a Hyper-V VM as JSON, for `stent import`. It changes nothing.

.EXAMPLE
.\describe-vm.ps1 -Name ehr1 -Path D:\Export\ehr1\ehr1.json
#>
param(
    [Parameter(Mandatory = $true)][string]$Name,
    [string]$Path = "$Name.json"
)
$ErrorActionPreference = 'Stop'
$namespace = 'root\virtualization\v2'

# Get-VM would take a name for a pattern.
$found = @(Get-VM | Where-Object { $_.Name -eq $Name -or "$($_.Id)" -eq $Name })
if ($found.Count -ne 1) {
    throw "$($found.Count) VMs are called $Name; run Get-VM as an administrator, and give one's name or id"
}
$vm = $found[0]
$processor = Get-VMProcessor -VM $vm
$memory = Get-VMMemory -VM $vm
$disks = @(Get-VMHardDiskDrive -VM $vm | Sort-Object ControllerType, ControllerNumber, ControllerLocation)
$dvds = @(Get-VMDvdDrive -VM $vm)
$adapters = @(Get-VMNetworkAdapter -VM $vm)
$settings = Get-CimInstance -Namespace $namespace -ClassName Msvm_VirtualSystemSettingData `
    -Filter "InstanceID = 'Microsoft:$($vm.Id)'"

# Older releases lack some commands.
function Invoke-IfKnown([string]$Command) {
    if (Get-Command $Command -ErrorAction SilentlyContinue) { & $Command -VM $vm }
}
$security = Invoke-IfKnown Get-VMSecurity

# Only a running guest tells its name.
function Get-GuestOs {
    $exchange = Get-CimInstance -Namespace $namespace -ClassName Msvm_KvpExchangeComponent `
        -Filter "SystemName = '$($vm.Id)'"
    foreach ($item in @($exchange.GuestIntrinsicExchangeItems | Where-Object { $_ })) {
        $node = ([xml]$item).SelectSingleNode(
            "/INSTANCE[PROPERTY[@NAME='Name']/VALUE='OSName']/PROPERTY[@NAME='Data']/VALUE")
        if ($node) { return $node.InnerText }
    }
}

function Find-Device($Device) {
    $lists = @{ disk = $disks; dvd = $dvds; network = $adapters }
    foreach ($kind in $lists.Keys) {
        $index = [array]::IndexOf(@($lists[$kind] | ForEach-Object { $_.Id }), $Device.Id)
        if ($index -ge 0) { return [ordered]@{ kind = $kind; index = $index } }
    }
}

if ($vm.Generation -eq 1) {
    $firmware = $null
    $floppy = [bool](Get-VMFloppyDiskDrive -VM $vm).Path
    $boot = foreach ($device in (Get-VMBios -VM $vm).StartupOrder) {
        switch ("$device") {
            'CD' { @{ kind = 'dvd' } }
            'IDE' { @{ kind = 'disk' } }
            'LegacyNetworkAdapter' { $adapters | Where-Object IsLegacy | ForEach-Object { Find-Device $_ } }
        }
    }
} else {
    $firmware = Get-VMFirmware -VM $vm
    $floppy = $false
    # An entry without a device is a loader's file, on one of the disks.
    $boot = foreach ($entry in $firmware.BootOrder) {
        if ($entry.Device) { Find-Device $entry.Device } else { @{ kind = 'disk' } }
    }
}

$description = [ordered]@{
    format = 'stent-hyper-v'
    version = 1
    name = $vm.Name
    state = "$($vm.State)"
    generation = [int]$vm.Generation
    guest_os = "$(Get-GuestOs)"
    bios_guid = $settings.BIOSGUID
    bios_serial = $settings.BIOSSerialNumber
    processors = [int]$processor.Count
    threads_per_core = [int]$processor.HwThreadCountPerCore
    nested = [bool]$processor.ExposeVirtualizationExtensions
    compatible_processor = [bool]$processor.CompatibilityForMigrationEnabled
    memory_bytes = [long]$memory.Startup
    dynamic_memory = [bool]$memory.DynamicMemoryEnabled
    secure_boot = "$($firmware.SecureBoot)" -eq 'On'
    secure_boot_template = $firmware.SecureBootTemplate
    tpm = [bool]$security.TpmEnabled
    shielded = [bool]$security.Shielded
    checkpoints = @(Get-VMSnapshot -VM $vm).Count
    floppy = $floppy
    com_ports = @(Get-VMComPort -VM $vm | Where-Object Path).Count
    host_devices = @(Invoke-IfKnown Get-VMAssignableDevice).Count + @(Invoke-IfKnown Get-VMFibreChannelHba).Count
    disks = @($disks | ForEach-Object {
        [ordered]@{
            place = "$($_.ControllerType) $($_.ControllerNumber):$($_.ControllerLocation)"
            path = $(if ($null -eq $_.DiskNumber) { $_.Path } else { $null })
            shared = [bool]$_.SupportPersistentReservations
            limited = $_.MaximumIOPS -gt 0
        }
    })
    dvds = @($dvds | ForEach-Object { if ("$($_.DvdMediaType)" -eq 'ISO') { $_.Path } else { '' } })
    adapters = @($adapters | ForEach-Object {
        $vlan = Get-VMNetworkAdapterVlan -VMNetworkAdapter $_
        $mode = "$($vlan.OperationMode)"
        [ordered]@{
            mac = $_.MacAddress
            switch = $_.SwitchName
            vlan_mode = $mode
            vlan = [int]$(if ($mode -eq 'Trunk') { $vlan.NativeVlanId } else { $vlan.AccessVlanId })
            filtered = "$($_.DhcpGuard) $($_.RouterGuard)" -match 'On' -or [bool]$_.AclList -or [bool]$_.ExtendedAclList
        }
    })
    boot = @($boot)
}

$file = $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Path)
[IO.File]::WriteAllText($file, (ConvertTo-Json $description -Depth 4) + "`n")
"Wrote $file. Shut the VM down, and copy that with these disks and their parents:"
$disks | Where-Object { $null -eq $_.DiskNumber } | ForEach-Object { "    $($_.Path)" }
