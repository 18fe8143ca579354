# Runs describe-vm.ps1 among stand-ins for Hyper-V's commands. That shows its logic, and nothing about
# Hyper-V. The importer's tests read the file that it must equal.
$ErrorActionPreference = 'Stop'
$script = Join-Path $PSScriptRoot '../../resources/hyper-v/describe-vm.ps1'
$fixture = Join-Path $PSScriptRoot '../import/fixtures/hyper-v-1.json'

function New-Drive($Location, $Path, $DiskNumber) {
    [pscustomobject]@{
        Id = "drive$Location"; ControllerType = 'SCSI'; ControllerNumber = 0; ControllerLocation = $Location
        Path = $Path; DiskNumber = $DiskNumber; SupportPersistentReservations = $false; MaximumIOPS = 0
    }
}
$global:hyperV = @{
    Generation = 2
    Drives = (New-Drive 2 'D:\VMs\lab_1F.avhdx'), (New-Drive 0 'Disk 4' 4), (New-Drive 1 'D:\VMs\data.vhdx')
    Adapter = [pscustomobject]@{
        Id = 'card'; MacAddress = '00155D010203'; SwitchName = 'External'; DhcpGuard = 'Off'; RouterGuard = 'Off'
        IsLegacy = $true
    }
}

function Get-VM {
    'lab [1]', 'lab 1' | ForEach-Object {
        [pscustomobject]@{ Name = $_; Id = [guid]::NewGuid(); State = 'Off'; Generation = $hyperV.Generation }
    }
}
function Get-VMProcessor($VM) { [pscustomobject]@{ Count = 4; HwThreadCountPerCore = 2 } }
function Get-VMMemory($VM) { @{ Startup = 1GB; DynamicMemoryEnabled = $true } }
function Get-VMHardDiskDrive($VM) { $hyperV.Drives }
function Get-VMDvdDrive($VM) { [pscustomobject]@{ Id = 'dvd'; DvdMediaType = 'None' } }
function Get-VMNetworkAdapter($VM) { $hyperV.Adapter }
function Get-VMNetworkAdapterVlan($VMNetworkAdapter) { @{ OperationMode = 'Access'; AccessVlanId = 40 } }
function Get-VMSecurity($VM) { @{ TpmEnabled = $true } }
function Get-VMSnapshot($VM) { 'one' }
function Get-VMComPort($VM) { [pscustomobject]@{ Path = '' } }
function Get-VMFloppyDiskDrive($VM) { @{ Path = $null } }
function Get-VMBios($VM) { @{ StartupOrder = 'CD', 'IDE', 'LegacyNetworkAdapter', 'Floppy' } }
function Get-VMFirmware($VM) {
    $order = @{ Device = $hyperV.Drives[0] }, @{ Device = $null }, @{ Device = $hyperV.Adapter }
    @{ SecureBoot = 'Off'; SecureBootTemplate = 'MicrosoftWindows'; BootOrder = $order }
}
function Get-CimInstance($Namespace, $ClassName, $Filter) {
    $item = '<INSTANCE><PROPERTY NAME="Data"><VALUE>{0}</VALUE></PROPERTY><PROPERTY NAME="Name"><VALUE>{1}</VALUE></PROPERTY></INSTANCE>'
    @{
        BIOSGUID = '{5A6B7C8D-9E0F-4A1B-8C2D-3E4F5A6B7C8D}'; BIOSSerialNumber = '1234-5678-90'
        GuestIntrinsicExchangeItems = ($item -f 'lab', 'FullyQualifiedDomainName'), ($item -f 'Windows Server 2022', 'OSName')
    }
}

$output = [IO.Path]::GetTempFileName()
try {
    $null = & $script -Name 'lab [1]' -Path $output
    if ((Get-Content -Raw $output) -cne (Get-Content -Raw $fixture)) {
        throw "it is not the fixture:`n$(Get-Content -Raw $output)"
    }
    $hyperV.Generation = 1
    $null = & $script -Name 'lab 1' -Path $output
    $order = (Get-Content -Raw $output | ConvertFrom-Json).boot.kind
    if ("$order" -cne 'dvd disk network') { throw "generation 1 boots from: $order" }
} finally {
    Remove-Item $output
}
'A Hyper-V VM is described.'
