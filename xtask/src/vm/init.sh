#!/busybox sh
# The virtual machine's first process. It takes the host's files for its root, with every change
# kept in memory, runs the job that the lab left in /run/lab, and turns the machine off.
set -e
/busybox mkdir -p /bin /proc /host /memory /root
/busybox mount -t proc proc /proc
/busybox --install -s /bin
for module in /module-*; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs tmpfs /memory
mkdir /memory/changes /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/changes,workdir=/memory/work overlay /root
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t devtmpfs devtmpfs /root/dev
mkdir -p /root/lib/modules
mount -o bind "/root$(readlink /root/run/lab/kernel)/lib/modules" /root/lib/modules

# The second serial port carries the job's output, and the third its exit status.
exec switch_root /root /bin/sh -c '
    stty -F /dev/ttyS1 raw
    xargs --null --arg-file=/run/lab/job env > /dev/ttyS1 2>&1
    echo $? > /dev/ttyS2
    /bin/busybox poweroff -f'
