report_utilization -file utilization.txt
report_timing_summary -file timing.txt
foreach check {-setup -hold} {
    set slack [get_property SLACK [get_timing_paths $check -max_paths 1]]
    if {$slack < 0} {
        error "Timing fails by $slack ns: see timing.txt. Generate the design with a lower --clock."
    }
}
write_bitstream -force bitmill.bit
